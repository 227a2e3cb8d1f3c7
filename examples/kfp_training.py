"""A Kubeflow pipeline, with nothing of Refloat in it. `train` fails once under `set_retry`.

pip install kfp
refloat run examples/kfp_training.py
"""

import os
import sys
from typing import NamedTuple

from kfp import compiler, dsl
from kfp.dsl import Dataset, Input, Metrics, Model, Output

IMAGE = os.environ.get("TRAINING_IMAGE", "python:3.11")


@dsl.component(base_image=IMAGE)
def prepare(rows: int, dataset: Output[Dataset]) -> int:
    with open(dataset.path, "w") as file:
        file.writelines(f"{x},{3 * x + 2}\n" for x in range(rows))
    dataset.metadata["columns"] = ["x", "y"]
    return rows


@dsl.component(base_image=IMAGE)
def train(dataset: Input[Dataset], model: Output[Model]):
    import json
    import os
    import statistics

    if os.environ["KFP_RETRY_INDEX"] == "0":
        raise ConnectionError("the feature store dropped the connection")
    with open(dataset.path) as file:
        xs, ys = zip(*(map(float, line.split(",")) for line in file), strict=True)
    slope, intercept = statistics.linear_regression(xs, ys)
    os.makedirs(model.path)
    with open(os.path.join(model.path, "weights.json"), "w") as file:
        json.dump({"slope": slope, "intercept": intercept}, file)
    model.metadata["features"] = dataset.metadata["columns"][:-1]


@dsl.component(base_image=IMAGE)
def evaluate(model: Input[Model], x: int, metrics: Output[Metrics]) -> float:
    import json

    with open(f"{model.path}/weights.json") as file:
        weights = json.load(file)
    prediction = weights["slope"] * x + weights["intercept"]
    metrics.log_metric("error", abs(prediction - (3 * x + 2)))
    return prediction


class Results(NamedTuple):
    prediction: float
    model: Model


@dsl.pipeline(name="training")
def training(rows: int = 100) -> Results:
    prepared = prepare(rows=rows)
    trained = train(dataset=prepared.outputs["dataset"]).set_retry(2, backoff_duration="1s")
    evaluated = evaluate(model=trained.outputs["model"], x=prepared.outputs["Output"])
    return Results(evaluated.outputs["Output"], trained.outputs["model"])


if __name__ == "__main__":
    compiler.Compiler().compile(training, sys.argv[1])
