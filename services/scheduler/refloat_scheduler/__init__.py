"""The scheduler decides what runs next, and is the only service that writes a run's journal.

An input passes through these modules in order:

1. `command_reader` checks a user's command and forwards it to the run's partition. Other services
   send their reports to that partition directly.
2. `partition` gathers each run's inputs into batches.
3. `writer` passes a batch to `core`, which does all the deciding, and commits the resulting events.
4. `outbox` publishes the work that those events imply, and `status_publisher` the events.

Start with `core/__init__.py` and `writer.py`.
"""
