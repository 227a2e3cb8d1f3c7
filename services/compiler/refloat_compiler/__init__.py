"""The compiler: turns a pipeline's source into a validated plan, or into all of its problems.

Read `compile.py` first. It is the whole compiler as one function that does no I/O, and `service.py`
puts that function on the bus. `sources.py` handles pipelines that name other files, `formats.py`
picks the front end for each file, and `capabilities.py` says what each back end can do.
"""
