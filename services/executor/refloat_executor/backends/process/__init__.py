"""The back end that runs each attempt as a process on this machine."""
