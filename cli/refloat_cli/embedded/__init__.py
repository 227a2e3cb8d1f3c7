"""Embedded mode: a real NATS server and the services, for as long as a command needs them."""
