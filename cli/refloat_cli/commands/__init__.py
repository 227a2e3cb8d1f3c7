"""One module for each command. Importing a module registers its command; `main.py` lists them.

A command's docstring is its `--help`. No command imports another. `run.py` is a good one to read
first.
"""
