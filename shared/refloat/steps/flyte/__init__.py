"""Describes and runs what is written with flytekit. It works in the user's Python, which has that.

No service may import these modules. The compiler's `frontends/flyte` reads the source that they
write, and its `source.py` has the shape of that.

- `describing.py` finds the workflow in a file, and writes the source.
- `graphs.py` writes a workflow's nodes, and `tasks.py` and `containers.py` a task's settings.
- `places.py` finds the line of each of those, and `quantities.py` every size that is asked for.
- `literals.py` turns Flyte's values into JSON and back, and `kinds.py` describes its types.
  `described.py` reads those descriptions.
- `running.py` runs one task.
"""

TAGS = frozenset(("$float", "$bytes", "$items", "$type", "$struct", "$stored"))
"""The keys that mark a value which JSON cannot hold. `literals.py` explains each."""
