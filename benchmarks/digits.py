"""The model that the searches in tuning.py tune: a small neural network on scikit-learn's digits.

Its size and its batches are fixed, so every epoch is the same amount of work.
"""

import json
import os
import pickle
import time
from pathlib import Path

import numpy
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier

import refloat

SPACE = {
    "rate": {"min": 1e-5, "max": 1.0, "log": True},
    "momentum": {"min": 0.0, "max": 0.99},
    "decay": {"min": 1e-6, "max": 10.0, "log": True},
    "noise": {"min": 0.0, "max": 0.5},
    "dropout": {"min": 0.0, "max": 0.5},
}
"""`noise` is added to the pixels of the training images, and `dropout` blanks a share of them."""


def parts():
    """Three fifths to train on, one by which the searches choose, and one that they never see."""
    images, labels = load_digits(return_X_y=True)
    fifth = numpy.arange(len(labels)) % 5
    return [(images[rows] / 16, labels[rows]) for rows in (fifth > 1, fifth == 0, fifth == 1)]


def new_model():
    draws = numpy.random.RandomState(0)  # With a number, each epoch would be shuffled alike.
    return MLPClassifier(64, solver="sgd", batch_size=32, random_state=draws)


def train(model, images, labels, rate, momentum, decay, noise, dropout):
    """One epoch."""
    model.set_params(learning_rate_init=rate, momentum=momentum, alpha=decay)
    if optimizer := getattr(model, "_optimizer", None):  # It has its own copy of a parent's values.
        optimizer.learning_rate, optimizer.momentum = rate, momentum
    draws = model.random_state
    images = images * (draws.random(images.shape) >= dropout) / (1 - dropout)
    model.partial_fit(images + draws.normal(0, noise, images.shape), labels, classes=range(10))


def loss_of(model, images, labels):
    right = model.predict_proba(images)[numpy.arange(len(labels)), labels]
    return -numpy.log(numpy.maximum(right, 1e-15)).mean()


@refloat.task(checkpoint=True)
def fit(rate, momentum, decay, noise, dropout, epochs: int, pause: float) -> None:
    training, validation, test = parts()
    saved = Path(os.environ["REFLOAT_CHECKPOINT"], "model")
    model = pickle.loads(saved.read_bytes()) if saved.exists() else new_model()
    for epoch in range(1, epochs + 1):
        refloat.report(epochs=epoch)  # An epoch counts in full once it has begun.
        train(model, *training, rate, momentum, decay, noise, dropout)
        time.sleep(pause)
        refloat.report(loss=loss_of(model, *validation), test_loss=loss_of(model, *test))
    saved.write_bytes(pickle.dumps(model))


@refloat.pipeline
def tune():
    search, arguments = json.loads(Path(__file__).with_name("search.json").read_text())
    search |= {"space": SPACE, "minimize": "loss", "metrics": ["epochs", "test_loss"]}
    fit.options(search=search)(**arguments)
