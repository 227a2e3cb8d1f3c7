"""The front end for Refloat's own format.

Read `pipeline.py` first, then `graph.py` for tasks and `scope.py` for `${{ }}` expressions.
"""
