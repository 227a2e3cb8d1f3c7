"""Copies remote artifacts (see `refloat.plan.remotes`) to and from local folders.

Read `transfers.py` first. It chooses among `buckets.py`, `web.py` and `git.py`, and has
`packing.py` deal with archives. All I/O here is blocking.
"""
