tasks:
  tune:
    search: {space: {x: {min: 0.0, max: 1.0}}, minimize: loss, trials: 3, seed: 1}
    parallelism: 1
    command: [echo, "loss=${{ item.x }}"]
outputs:
  trials: ${{ tasks.tune.outputs.trials }}
