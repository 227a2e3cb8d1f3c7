"""The store, which holds artifacts, logs, checkpoints and the cache in a folder or a bucket.

Read store.py first: it gives both the same interface of keys and bytes. content.py keeps artifacts
in it by their digests, and owners.py decides when they can be removed.

Every function here that is not `async` does blocking I/O, so async code calls it in a thread. The
store has these keys:

- `<run>/<node>/<attempt>/`: an attempt's log and manifest. `<run>` is the run's id and uid.
- `<run>/<node>/checkpoints/`: a node's checkpoints.
- `shared/content/`: artifacts, by digest.
- `shared/owners/`: who needs each artifact.
- `shared/cache/`: the cache's entries.
- `shared/uploads/`: the owners of uploads that no run has used yet.
- `projects/<name>/`: a store like this one for each project but the default one.
"""
