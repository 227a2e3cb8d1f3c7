"""Installs the CRDs of custom kinds, such as RayJob, in the test cluster.

A kind gets its project's own CRD if the folder REFLOAT_TEST_CRDS has it, and otherwise a CRD
without a schema. No controller is installed, so tests write the status themselves.
"""

import gzip
import os
from pathlib import Path

import yaml

from tests.support.cli import REPOSITORY
from tests.support.kubernetes import manifest
from tests.support.waiting import eventually

REAL = Path(os.environ.get("REFLOAT_TEST_CRDS", REPOSITORY.parent / "shared/crds"))
KINDS = {
    "RayJob": ("ray.io", "v1", "ray.io_rayjobs.yaml.gz"),
    "PyTorchJob": ("kubeflow.org", "v1", "kubeflow.org_pytorchjobs.yaml.gz"),
    "JobSet": ("jobset.x-k8s.io", "v1alpha2", "jobset.x-k8s.io_jobsets.yaml.gz"),
    "Workflow": ("argoproj.io", "v1alpha1", "argoproj.io_workflows.full.yaml.gz"),
}


def schemaless(group, version, kind):
    """Returns a CRD that accepts any fields."""
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    served = {
        "name": version,
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": schema},
    }
    served["subresources"] = {} if kind == "Workflow" else {"status": {}}
    names = {"kind": kind, "plural": f"{kind.lower()}s"}
    spec = {"group": group, "scope": "Namespaced", "names": names, "versions": [served]}
    crd = manifest(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        f"{names['plural']}.{group}",
        spec=spec,
    )
    # Kubernetes demands this of a group that ends in k8s.io, as Spark's does.
    crd["metadata"]["annotations"] = {"api-approved.kubernetes.io": "unapproved, for tests"}
    return crd


async def install(cluster, kind, group=None):
    """Installs a kind's CRD if it is missing and waits for it. Returns the apiVersion."""
    group, version, file = KINDS.get(kind, (group, "v1", "none"))
    crd = schemaless(group, version, kind)
    if (REAL / file).exists() and not await is_installed(cluster, crd):
        crd = yaml.load(gzip.decompress((REAL / file).read_bytes()), yaml.CSafeLoader)
    await establish(cluster, crd)
    return f"{group}/{version}"


async def is_installed(cluster, crd):
    return await cluster.do(
        "get", "crd", crd["metadata"]["name"], "--ignore-not-found", "-o", "name"
    )


async def establish(cluster, crd):
    """Installs a CRD if it is missing, and waits until it is served."""
    name = crd["metadata"]["name"]
    if not await is_installed(cluster, crd):
        await cluster.apply(crd)

    async def established():
        return "Established=True" in await cluster.do(
            "get",
            "crd",
            name,
            "-o",
            "jsonpath={range .status.conditions[*]}{.type}={.status} {end}",
        )

    await eventually(established)
