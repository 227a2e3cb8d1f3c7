# Tunes a scikit-learn model by cross-validation, then trains the best on all the training data.
# It needs scikit-learn: pip install 'refloat[search]'. As pods, it needs an image that has it.
name: digits
params:
  trials: 12
  image: jupyter/scipy-notebook
defaults:
  image: ${{ params.image }}
files: [digits.py]
tasks:
  tune:
    search:
      space:
        c: {min: 0.1, max: 100, log: true}
        gamma: {min: 1.0e-5, max: 0.1, log: true}
      maximize: accuracy
      algorithm: {name: tpe, initial: 5}
      trials: ${{ params.trials }}
      seed: 1
    parallelism: 2
    command: [python3, digits.py, validate, "${{ item.c }}", "${{ item.gamma }}"]
  retrain:
    command:
      - python3
      - digits.py
      - train
      - ${{ tasks.tune.outputs.best.params.c }}
      - ${{ tasks.tune.outputs.best.params.gamma }}
    outputs: {model: path, accuracy: float}
outputs:
  best: ${{ tasks.tune.outputs.best.params }}
  test_accuracy: ${{ tasks.retrain.outputs.accuracy }}
