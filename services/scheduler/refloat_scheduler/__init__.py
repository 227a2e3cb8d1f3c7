"""Decides what runs next. It is the only writer of a run's journal."""
