"""Each module runs the same workloads on one engine, and prints one line of JSON for each."""
