"""Talks to the Kubernetes API server.

Read `api` first, which sends the requests with the `credentials`. `cluster` creates and deletes
objects, `watch` follows their changes, `logs` copies a container's log with the help of `log_text`,
and `exec` runs a command in a container.
"""
