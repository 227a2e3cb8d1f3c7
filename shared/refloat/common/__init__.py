"""Small tools that every other layer uses. This package imports nothing else from Refloat.

Read `problems.py` and `errors.py` first, because they define how all the code reports a mistake.
`values.py` defines the values that flow through a pipeline. The other modules stand alone.
"""
