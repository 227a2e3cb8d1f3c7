"""A run as users see it, built from the events of its journal. Nothing here does I/O.

Read `models.py` first, for `Run`, `Node` and `Attempt`, and then `projection.py`, which builds
them. `timeline.py` and `leaderboards.py` are two further views: of attempts over time, and of the
trials of a search.
"""
