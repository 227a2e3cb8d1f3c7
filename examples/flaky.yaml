# `train` fails on its first attempt, is retried after a second, and succeeds.
name: flaky
params:
  rows: 200
files: [fit.py]
defaults:
  image: python:3.11
tasks:
  prepare:
    env:
      ROWS: ${{ params.rows }}
    script: |
      seq "$ROWS" | awk '{ print $1 "," 3 * $1 + 2 }' > "$REFLOAT_OUTPUTS/data"
    outputs: {data: path}
  train:
    command: [python3, fit.py, "${{ tasks.prepare.outputs.data }}"]
    resources: {memory: 256Mi}
    retry: {limit: 2, backoff: 1s}
    timeout: 5m
    outputs: {slope: float, model: path}
  report:
    command: [echo, "The slope is ${{ tasks.train.outputs.slope }}"]
outputs:
  slope: ${{ tasks.train.outputs.slope }}
