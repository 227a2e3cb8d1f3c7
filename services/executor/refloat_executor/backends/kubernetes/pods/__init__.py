"""What tasks and resources both need to know about pods.

Read `manifest` first, which explains how a task's pod is laid out. `status` turns a pod's status
into facts. `removal` and `predecessors` together keep two attempts of a node from running at once.
"""
