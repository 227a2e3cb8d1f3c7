"""A support vector machine for scikit-learn's digits: `validate C GAMMA`, or `train C GAMMA`."""

import os
import pickle
import sys
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.svm import SVC

mode, c, gamma = sys.argv[1:]
x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
model = SVC(C=float(c), gamma=float(gamma))

if mode == "validate":
    print(f"accuracy={cross_val_score(model, x, y, cv=3).mean()}")
else:
    outputs = Path(os.environ["REFLOAT_OUTPUTS"])
    (outputs / "model").write_bytes(pickle.dumps(model.fit(x, y)))
    (outputs / "accuracy").write_text(str(model.score(x_test, y_test)))
