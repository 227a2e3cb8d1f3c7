"""The bubblewrap sandbox for tasks that were written for a container.

Read launcher.py first: it decides what a task can see and write. layout.py keeps the list of
mounts, bubblewrap.py tests whether the machine allows a sandbox, and entry.py runs inside it.
"""
