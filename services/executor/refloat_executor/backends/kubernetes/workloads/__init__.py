"""Runs a task whose pods an operator makes, such as a Flyte task that needs a RayJob.

Such an attempt is a resource whose pods are the task's own, helpers included. `manifest` builds
it, and `execution` adds the task's files to what `resources` does for any resource.
"""
