"""The programs behind `reuse`. They run in the user's Python, with only the standard library.

- `programs.py` tells which commands are Python programs, and `preloads.py` what they import first.
- `fork_server.py` imports that once, and forks for each attempt. `forked.py` makes the child look
  like a new Python, with the help of `prepared.py`, and `namespaces.py` moves it into its sandbox.
  `observing.py` finds out whether the imports would go otherwise for an attempt.
- `agent.py` is the first process of a worker pod, and runs attempts there one after another. It has
  `attempt.py` for one of them, `running.py` for its processes, `spool.py` for its log, and
  `tidying.py` for what it leaves behind.
  `frames.py` has what the agent and the executor say to each other.
"""
