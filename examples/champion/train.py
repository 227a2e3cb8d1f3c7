"""Fits a line by gradient descent, and writes a picture, a table and a report: `train.py RATE`."""

import json
import os
import random
import sys
from pathlib import Path
from statistics import fmean

rate = float(sys.argv[1])
noise = random.Random(0)
points = [(n / 60, 2 * n / 60 + 1 + noise.gauss(0, 0.1)) for n in range(60)]
training, held_out = points[::2], points[1::2]

slope = intercept = 0.0
for epoch in range(1, 41):
    misses = [(x, slope * x + intercept - y) for x, y in training]
    print(f"reported metrics: epoch={epoch} loss={fmean(m * m for _, m in misses)}")
    slope -= rate * fmean(2 * miss * x for x, miss in misses)
    intercept -= rate * fmean(2 * miss for _, miss in misses)

rows = [(x, y, slope * x + intercept) for x, y in held_out]
error = fmean(abs(predicted - y) for _, y, predicted in rows)

outputs = Path(os.environ["REFLOAT_OUTPUTS"])
(outputs / "error").write_text(f"{error:.4f}")
(outputs / "model.json").write_text(json.dumps({"slope": slope, "intercept": intercept}))
(outputs / "predictions.csv").write_text(
    "x,y,predicted\n" + "".join(f"{x:.3f},{y:.3f},{predicted:.3f}\n" for x, y, predicted in rows)
)
(outputs / "report.md").write_text(
    f"# y = {slope:.2f} x + {intercept:.2f}\n\n"
    f"On {len(rows)} points that it has not seen, the line is off by **{error:.4f}** on average.\n"
)
dots = "".join(f'<circle cx="{400 * x:.0f}" cy="{280 - 80 * y:.0f}" r="3"/>' for x, y in held_out)
line = f"M0 {280 - 80 * intercept:.0f} l400 {-80 * slope:.0f}"
(outputs / "fit.svg").write_text(
    '<svg xmlns="http://www.w3.org/2000/svg" width="400" height="240" fill="steelblue">'
    f'{dots}<path d="{line}" stroke="darkorange" stroke-width="2"/></svg>'
)
