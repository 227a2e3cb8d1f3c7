"""The Python clients, and what they do on the user's machine. Read `asynchronous.py` first.

`blocking.py` wraps that client for code without `await`. It talks to the services through
`sending.py`, `following.py`, `uploads.py` and `downloads.py`. `loading.py` reads a pipeline and its
files from disk, `path_params.py` prepares the data that parameters name, and `local_files.py` tells
later whether any of that has changed.
"""
