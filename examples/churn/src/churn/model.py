"""Fits and scores the model. Nothing here knows of Refloat."""

from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score


def fit(data, depth):
    return RandomForestClassifier(20, max_depth=depth, random_state=0).fit(*data)


def score(model, data):
    inputs, left = data
    return round(float(roc_auc_score(left, model.predict_proba(inputs)[:, 1])), 3)
