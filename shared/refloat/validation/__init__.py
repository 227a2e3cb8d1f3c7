"""Checks on the tasks and resources of a plan that need no cluster.

Read `tasks.py` first, whose `Validator` the compiler and the executor both use. It calls
`manifest_shapes.py` to check the structure of a manifest.
"""
