"""The back end that runs each attempt as a process on the executor's machine.

Read execution.py first: it follows one attempt from start to end. groups.py and spawner.py start
and kill the processes, and disk_guard.py holds them back on a full disk. isolation.py,
environments.py and `sandbox` stand in for a container, and `dependencies` finds what a result
depends on.
"""
