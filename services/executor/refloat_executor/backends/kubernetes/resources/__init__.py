"""Runs any Kubernetes object, such as a Job or a RayJob, as an attempt.

Read `execution` first. `manifest` builds the object, and `finder` and `pods` follow the pods that
it owns. `history` remembers what happened to them, from which `outcome`, `progress` and `blame` say
whether the resource has ended, what it waits for and why it failed. An operator here is the
controller of a kind. What differs between kinds is mostly in the table in
`refloat.plan.resource_kinds`.
"""
