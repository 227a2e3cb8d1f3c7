"""What the commands and `refloat.run` print for people.

`reports.py` formats runs and problems, `progress.py` shows a run while it goes on, `outcomes.py`
explains how it ended, and `text.py` has the helpers that they use.
"""
