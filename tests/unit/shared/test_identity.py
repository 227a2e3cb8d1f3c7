"""A resource's identity ignores its placement and size, and changes with anything else."""

import pytest

from refloat.plan.identity import IdentityHasher
from refloat.plan.manifests import merge
from refloat.plan.model import Manifest, Resource
from refloat.plan.terms import Constant

POD = {"containers": [{"name": "main", "image": "i"}]}
JOB = {"apiVersion": "batch/v1", "kind": "Job", "spec": {"template": {"spec": POD}}}
CUSTOM = {
    "apiVersion": "example.com/v1",
    "kind": "LoadTest",
    "spec": {"worker": POD, "requests": 100},
}
OTHER_SIZE_AND_PLACEMENT = {
    "containers": [{"name": "main", "resources": {"limits": {"memory": "1Gi"}}}],
    "nodeSelector": {"a": "b"},
}


def identity(manifest):
    return IdentityHasher(
        Resource(manifest=Manifest(term=Constant(value=manifest), path=""))
    ).identify({})


@pytest.mark.parametrize(
    ("manifest", "spec", "is_same"),
    [
        (JOB, {"template": {"spec": OTHER_SIZE_AND_PLACEMENT}, "backoffLimit": 3}, True),
        (JOB, {"completions": 2}, False),
        (CUSTOM, {"worker": OTHER_SIZE_AND_PLACEMENT}, True),
        (CUSTOM, {"requests": 5000}, False),
        (CUSTOM, {"limits": {"rate": 1}}, False),
        (CUSTOM, {"affinity": "session"}, False),
        (CUSTOM, {"activeDeadlineSeconds": 60}, False),
        (CUSTOM, {"tls": {}}, False),
        (CUSTOM, {"targets": [None]}, False),
    ],
)
def test_only_placement_and_size_are_left_out(manifest, spec, is_same):
    assert (identity(merge(manifest, {"spec": spec})) == identity(manifest)) is is_same
