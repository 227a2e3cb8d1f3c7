"""The decorators for Python steps, and the program that runs a step.

This package travels with the user's codebase, into images that have no Refloat and may have Python
3.10. So it imports only the standard library. Every step pays for what `runner.py` imports, so
those modules import slow ones, even `typing`, only where they are needed.

- `decorators.py` and `gates.py` have what users call, and `interfaces.py` has its types.
- `tracing.py` calls a pipeline's function with `futures.py` in place of values, and writes down the
  tasks that it calls, in the native format. `sources.py` writes the rest of the source.
- `ordering.py` makes the steps below an approval or a sleep wait for it.
- `runner.py` runs one step, and `values.py` turns its arguments and its result into JSON and files.
- `scripts.py` and `notebooks.py` make a module that a step can import out of `__main__`.
- `describing.py` puts those together for the client.
- `workers` keeps a Python, or a pod, ready for the next attempt.
- `flyte` does the same for flytekit's tasks. It alone imports a library, which their Python has.
"""
