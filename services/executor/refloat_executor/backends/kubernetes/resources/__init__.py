"""Runs any Kubernetes object, such as a Job or a RayJob, as an attempt.

Read `execution` first. `manifest` builds the object, `status` reads it, and `pods` follows the pods
that its operator makes. An operator here is the controller of a kind. What differs between kinds is
mostly in the table in `refloat.plan.resource_kinds`.
"""
