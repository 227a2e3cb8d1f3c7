"""The `refloat` command, and the embedded mode in which it runs the bus and the services itself.

`main.py` is the entry point, and `commands/` has a file for each command. Read `app.py` for what
happens around every command, and `session.py` for how one command works both with a deployment and
in embedded mode.

Many imports here are inside functions. That is deliberate: each command then loads only the
libraries and services that it uses, and starts sooner.
"""
