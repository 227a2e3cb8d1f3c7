"""Runs the attempts of tasks that have `reuse` in worker pods, which stay for the next attempt.

Read `execution` first. `manifest` makes a worker out of a task's pod, `pool` hands workers out, and
`worker` is one of them, with the `stream` to its agent. `results` reads what the agent says of an
attempt. The agent itself is in refloat/steps/workers.
"""
