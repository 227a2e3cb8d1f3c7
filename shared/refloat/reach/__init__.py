"""Finds the code and the files of a codebase that a Python step can reach, without running any.

The compiler makes a step's identity from that, and the client sends only the modules that it
touches. Read `walk.py` first. `statements.py` parses a module, `modules.py` follows names from one
module to another, and `effects.py` tells the statements that matter even if nothing names them.

Every doubt is settled in favour of reaching more, since that only costs a rerun.
"""
