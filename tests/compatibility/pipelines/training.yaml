# The first attempt of `train` never ends. A later one succeeds only if it gets the first's checkpoint.
tasks:
  make:
    script: echo data > "$REFLOAT_OUTPUTS/data"
    outputs: {data: path}
  train:
    env: {DATA: "${{ tasks.make.outputs.data }}"}
    script: |
      if [ $REFLOAT_ATTEMPT = 1 ]; then
        echo training
        echo "saved by attempt 1" > step && mv step "$REFLOAT_CHECKPOINT"
        exec sleep 600
      fi
      cat "$DATA" "$REFLOAT_CHECKPOINT/step" > "$REFLOAT_OUTPUTS/text"
    checkpoint: {every: 1s}
    outputs: {text: str}
outputs:
  resumed: ${{ tasks.train.outputs.text }}
