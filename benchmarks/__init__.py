"""The benchmarks behind the published figures. Read `run` first, then harness.py."""
