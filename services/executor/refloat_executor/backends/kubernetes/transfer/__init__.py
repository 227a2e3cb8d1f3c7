"""Copies files into and out of a pod, by running commands in its helpers.

There are two routes. Read `relay` first, which passes everything through the executor. `direct`
overrides the parts of it that a helper can do with the bucket itself. `checkpoint_script` has the
relay's shell scripts for checkpoints.
"""
