"""The messages that clients and services exchange, and the names and layouts that they agree on.

Read events.py first, which has the public commands and events. internal.py has the messages that
are not public. The field names and `type` values in both are part of the stored format.

- commands.py validates a command.
- node_ids.py and attempt_names.py derive the names of nodes and attempts.
- bundles.py, file_trees.py and tar.py describe the files that travel between machines.
"""
