# `report` reads every kind of result, and fails on its first `failures` attempts.
name: everything
description: first draft
params:
  failures: 1
  table: {type: path}
files: [greet.sh]
tasks:
  make:
    script: |
      sh greet.sh > "$REFLOAT_OUTPUTS/file"
      cd "$REFLOAT_OUTPUTS"
      mkdir -p folder/inner folder/empty parts
      echo weights > folder/inner/weights
      echo true > folder/tool && chmod +x folder/tool
      echo a > parts/1 && echo b > parts/2
      echo made
    outputs: {file: path, folder: path, parts: [path]}
  ingest:
    command: [cat, "${{ params.table }}"]
  large:
    script: head -c 300000 /dev/zero | tr '\0' x > "$REFLOAT_OUTPUTS/text"
    outputs: {text: str}
  each:
    for_each: ${{ range(2) }}
    tasks:
      shard:
        env: {N: "${{ item }}"}
        script: echo $N > "$REFLOAT_OUTPUTS/data"; echo $((N * 10)) > "$REFLOAT_OUTPUTS/score"
        outputs: {data: path, score: int}
      odd: {command: ["false"], when: item == 1, allow_failure: true}
    outputs:
      data: ${{ tasks.shard.outputs.data }}
      score: ${{ tasks.shard.outputs.score }}
  called: {pipeline: square.yaml, params: {n: 2}}
  flaky: {script: test $REFLOAT_ATTEMPT -gt 1, retry: {limit: 1, backoff: 0}, timeout: 1h}
  report:
    env:
      FAILURES: ${{ params.failures }}
      VALUES: ${{ size(tasks.large.outputs.text) }} ${{ tasks.each.outputs.score }} ${{ tasks.called.outputs.square }}
    command:
      - sh
      - -efc
      - |
        echo "attempt $REFLOAT_ATTEMPT"
        test "$REFLOAT_ATTEMPT" -gt "$FAILURES"
        test "$(sh greet.sh)" = hello
        { cat "$@"; printf '%s\n' $(echo "$VALUES" | sed 's/, /,/'); } > "$REFLOAT_OUTPUTS/text"
      - report
      - ${{ tasks.make.outputs.file }}
      - ${{ tasks.make.outputs.folder }}/inner/weights
      - ${{ tasks.make.outputs.parts }}
      - ${{ tasks.each.outputs.data }}
      - ${{ params.table }}
    outputs: {text: str}
finally:
  notify: {command: [echo, "${{ run.state }}"]}
outputs:
  report: ${{ tasks.report.outputs.text }}
