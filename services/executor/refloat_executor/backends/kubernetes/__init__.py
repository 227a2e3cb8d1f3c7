"""The back end that runs a task as a pod, and a resource as the object in its manifest.

Read `backend` first, and then `tasks.execution`, which follows one attempt from start to end.

- `tasks` and `resources` run the two kinds of attempt. `workloads` runs a task as a resource.
- `workers` runs tasks in pods that stay for the next attempt.
- `dependencies` records the images, Secrets and ConfigMaps that an attempt used.
- `transfer` copies files into and out of pods.
- `pods` builds a pod's manifest, reads its status and removes it.
- `client` talks to the API server.
- `labels` marks the objects that Refloat creates, and `sweeper` removes those left behind.
- `dry_run`, `permissions` and `cluster_queries` ask the cluster questions outside any attempt.
"""
