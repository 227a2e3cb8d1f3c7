"""Everything that touches NATS. The cores import none of it."""
