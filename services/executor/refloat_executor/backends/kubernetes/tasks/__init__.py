"""Runs a task as a pod.

Read `execution` first. It follows the pod through `pod`, and moves its files through `files`.
"""
