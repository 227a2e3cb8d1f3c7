name: everything
params: {n: 2, rate: {type: float, default: 0.1}}
defaults: {image: "python:3.11", retry: {limit: 1, backoff: 1s, rules: [{exit_codes: [3], verdict: fatal}]}}
deadline: 1h
tasks:
  make:
    script: echo 1 > "$REFLOAT_OUTPUTS/n"
    env: {A: "${{ params.n }}", B: {secret: s, key: k}}
    outputs: {n: int, data: path}
    resources: {cpu: 1, memory: 1Gi}
    checkpoint: {every: 5m}
    pod: {nodeSelector: {a: b}, containers: [{name: main, securityContext: {runAsUser: 1}}]}
  each:
    for_each: ${{ range(tasks.make.outputs.n) }}
    when: ${{ item > 0 }}
    parallelism: 2
    tasks: {inner: {command: [echo, "${{ item }}"], cache: true, timeout: 5}}
    finally: {last: {command: [echo, "${{ run.state }}"]}}
  tune:
    search:
      space: {a: [1, x], b: {min: 1, max: 9, log: true}}
      minimize: loss
      algorithm: {name: hyperband, budget: b, max_budget: 9}
      metrics: {acc: max}
      collect: {file: m.log, patterns: ["(a)=(1)"]}
      early_stopping: {min_trials: 2}
    resource:
      apiVersion: batch/v1
      kind: Job
      spec: {template: {spec: {containers: [{name: m, image: a, command: [a, "${{ item.a }}"], env: [{name: A, value: b}]}]}}}
    after: [make]
    allow_failure: true
outputs: {best: "${{ tasks.tune.outputs.best }}"}
