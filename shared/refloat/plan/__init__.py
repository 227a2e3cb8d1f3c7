"""The plan, which every source format compiles to."""
