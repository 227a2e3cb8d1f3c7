params: {wait: 1s}
tasks:
  make:
    script: echo data > "$REFLOAT_OUTPUTS/data"
    outputs: {data: path}
  flaky:
    env: {DATA: "${{ tasks.make.outputs.data }}"}
    script: test $REFLOAT_ATTEMPT -gt 1 && cat "$DATA" > "$REFLOAT_OUTPUTS/text"
    retry: {limit: 1, backoff: "${{ params.wait }}"}
    outputs: {text: str}
outputs:
  read: ${{ tasks.flaky.outputs.text }}
