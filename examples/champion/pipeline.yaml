# Trains a model, and publishes it only if it beats the last one that was published.
name: champion
params:
  rate: {default: 0.05, description: The learning rate}
files: [train.py]
defaults:
  image: python:3.11
previous:
  champion: {labels: {published: "true"}}
tasks:
  train:
    command: [python3, train.py, "${{ params.rate }}"]
    outputs: {error: float, model.json: path, fit.svg: path, predictions.csv: path, report.md: path}
  publish:
    when: ${{ previous.champion == null || tasks.train.outputs.error < previous.champion.outputs.error }}
    command: [cat, "${{ tasks.train.outputs['model.json'] }}"]
labels:
  published: ${{ tasks.publish.state == 'succeeded' }}
outputs:
  error: ${{ tasks.train.outputs.error }}
  model: ${{ tasks.train.outputs['model.json'] }}
