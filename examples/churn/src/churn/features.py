"""Makes the table that the model learns from."""

from sklearn.datasets import make_classification
from sklearn.model_selection import train_test_split


def customers(rows):
    """Stands in for a query. One customer in five leaves."""
    return make_classification(rows, n_informative=6, weights=[0.8], random_state=0)


def split(table):
    inputs, left = table
    train_x, test_x, train_y, test_y = train_test_split(inputs, left, random_state=0)
    return (train_x, train_y), (test_x, test_y)
