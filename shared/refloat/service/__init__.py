"""What all the services have in common. Read base.py first.

- base.py: the `Service` class, which connects to the bus, starts the handlers and stops them.
- delivery.py: when a queue's message is acked, redelivered or set aside as a dead letter.
- slow_messages.py: a consumer for messages that take longer than their queue's ack wait.
- held_messages.py: the keep-alives for such messages.
- computing.py: the threads for long computations.
- subscribers.py: a workaround for FastStream's pull loop on a closed connection.
- http.py and health.py: the HTTP server, and the probes and metrics that it serves.
- doctor.py: the checks of `refloat doctor`.
"""
