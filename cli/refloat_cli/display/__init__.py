"""What the commands print for people.

`reports.py` formats runs and problems, `progress.py` shows a run while it goes on, and `text.py`
has the helpers that both use.
"""
