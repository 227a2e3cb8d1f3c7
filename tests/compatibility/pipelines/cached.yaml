# The artifact names the run that made it, so a reader can tell if it was made again.
params: {key: 1}
tasks:
  make:
    env: {KEY: "${{ params.key }}"}
    script: echo "made by $REFLOAT_RUN_ID" > "$REFLOAT_OUTPUTS/data"
    outputs: {data: path}
    cache: true
  read:
    env: {DATA: "${{ tasks.make.outputs.data }}"}
    script: test $REFLOAT_ATTEMPT -gt 1 && cat "$DATA" > "$REFLOAT_OUTPUTS/text"
    outputs: {text: str}
outputs:
  read: ${{ tasks.read.outputs.text }}
