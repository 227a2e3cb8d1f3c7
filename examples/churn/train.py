"""A scikit-learn codebase as a pipeline. docs/getting-started/python.md goes through it."""

from churn import features, model

import refloat


@refloat.task
def load(rows: int) -> tuple[tuple, tuple]:
    return features.split(features.customers(rows))


@refloat.task(resources={"memory": "1Gi"})
def fit(depth: int, data):
    return model.fit(data, depth)


@refloat.task
def choose(models, data):
    scores = {each.max_depth: model.score(each, data) for each in models}
    best = max(scores, key=scores.get)
    return {"depth": best, "auc": scores[best]}


@refloat.pipeline(cache=True, packages="requirements.txt")
def train(rows: int = 2000):
    training, test = load(rows)
    best = choose(fit.map([2, 8], data=training), test)
    return {"depth": best["depth"], "auc": best["auc"]}
