"""The Python clients, and what they do on the user's machine. Read `asynchronous.py` first.

`blocking.py` wraps that client for code without `await`. It reaches an installation through the
interfaces in `transport.py` and `reading.py`. The modules `bus_*.py` implement those on NATS, with
the help of `sending.py`, `open_run.py` and `following.py`, and the modules `http_*.py` through the
gateway.

`loading.py` reads a pipeline and its files from disk, `path_params.py` prepares the data that
parameters name, and `local_files.py` tells later whether any of that has changed. The modules
`python_*.py` do the same for pipelines in Python, and `running.py` is `refloat.run`, which starts
embedded mode through `hosting.py`.
"""
