"""The Python clients, and what they do on the user's machine. Read `asynchronous.py` first.

`blocking.py` wraps that client for code without `await`. It talks to the services through
`sending.py`, `uploads.py`, `downloads.py` and `installation.py`. `loading.py` reads a pipeline and
its files from disk, `path_params.py` prepares the data that parameters name, and `local_files.py`
tells later whether any of that has changed. The modules `python_*.py` do the same for pipelines in
Python, and `running.py` is `refloat.run`, which starts embedded mode through `hosting.py`.

Runs are read through the interface in `reading.py`. `bus_reader.py` implements it, with the help of
`open_run.py` and `following.py`.
"""
