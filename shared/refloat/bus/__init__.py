"""Everything that touches NATS. The services' cores import none of it.

Read topology.py first, which names every subject and stream, and then connection.py, whose `Bus`
the other modules take as an argument.

- Setting up: connect.py, streams.py, stored_format.py and migration.py.
- Moving messages: publisher.py, consumer.py, scan.py and discovery.py.
- What is stored: journal.py, run_index.py, claims.py, command_replies.py, blobs.py and
  large_values.py.

A *position* is the number that a stream gives a message, which NATS calls its stream sequence. A
key-value bucket is a stream named `KV_<bucket>`, with the subject `$KV.<bucket>.<key>` for each
key. Several modules use those names directly, where nats-py's bucket API lacks an operation.
"""
