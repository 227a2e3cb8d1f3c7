"""What several front ends share. Read `context.py` first, and then `fields.py`."""
