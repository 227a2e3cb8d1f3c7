"""Fits a line to a file of x,y rows. Its first attempt fails on purpose, to show a retry."""

import csv
import json
import os
import statistics
import sys
from pathlib import Path

if os.environ["REFLOAT_ATTEMPT"] == "1":
    sys.exit("connection reset by the feature store")

with Path(sys.argv[1]).open() as rows:
    xs, ys = zip(*((float(x), float(y)) for x, y in csv.reader(rows)), strict=True)
slope, intercept = statistics.linear_regression(xs, ys)
print(f"fitted {len(xs)} rows")

outputs = Path(os.environ["REFLOAT_OUTPUTS"])
(outputs / "slope").write_text(str(slope))
(outputs / "model").write_text(json.dumps({"slope": slope, "intercept": intercept}))
