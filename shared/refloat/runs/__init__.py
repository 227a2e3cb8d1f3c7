"""A run as users see it, built from the events of its journal. Nothing here does I/O.

Read `models.py` first, for `Run`, `Node` and `Attempt`, and then `projection.py`, which builds
them. A reader that wants only a part of a run asks `outline.py` which nodes those are and where
their events are, and `details.py` turns the events into the models of `views.py`. `timeline.py` and
`leaderboards.py` are two further views: of attempts over time, and of the trials of a search.
"""
