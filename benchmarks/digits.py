"""The model that the searches in search.py tune: a small neural network on scikit-learn's digits."""

import json
import os
import pickle
from pathlib import Path

import numpy
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier

import refloat


@refloat.task(checkpoint=True)
def fit(rate: float, decay: float, epochs: int) -> None:
    images, labels = load_digits(return_X_y=True)
    images, is_held_out = images / 16, numpy.arange(len(labels)) % 4 == 0
    model = MLPClassifier(256, solver="sgd", batch_size=8, random_state=0)
    if (saved := Path(os.environ["REFLOAT_CHECKPOINT"], "model")).exists():
        model = pickle.loads(saved.read_bytes())
        del model._optimizer  # It holds the parent's rate.
    model.set_params(learning_rate_init=rate, alpha=decay)
    for epoch in range(1, epochs + 1):
        model.partial_fit(images[~is_held_out], labels[~is_held_out], classes=range(10))
        loss = log_loss(labels[is_held_out], model.predict_proba(images[is_held_out]))
        refloat.report(loss=loss, epochs=epoch)
    saved.write_bytes(pickle.dumps(model))


@refloat.pipeline
def tune():
    space = {
        "rate": {"min": 1e-4, "max": 1.0, "log": True},
        "decay": {"min": 1e-6, "max": 10.0, "log": True},
    }
    search, epochs = json.loads(Path(__file__).with_name("search.json").read_text())
    search |= {"space": space, "minimize": "loss", "metrics": ["epochs"]}
    fit.options(search=search, parallelism=2)(epochs=epochs)
