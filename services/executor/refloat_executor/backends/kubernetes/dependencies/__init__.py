"""What a pod's result depends on outside the pipeline: the cluster, images, Secrets and ConfigMaps.

Read `recorder` first, which notes what an attempt really used. `digests` finds out later what a new
attempt would get, so that the cache or a resume can tell whether the result is outdated. The other
modules serve these two.
"""
