params: {n: 1}
tasks:
  square:
    env: {N: "${{ params.n }}"}
    script: echo $((N * N)) > "$REFLOAT_OUTPUTS/square"
    outputs: {square: int}
outputs:
  square: ${{ tasks.square.outputs.square }}
