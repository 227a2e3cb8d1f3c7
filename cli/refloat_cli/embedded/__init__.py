"""Embedded mode: a real NATS server and the services, for as long as a command needs them.

Several commands can use one home at once. They share its server (`server.py`), and use file locks
to agree on which of them runs each run (`run_locks.py`). Read `session.py` first.
"""
