"""Records what one attempt's pods really used: the dependencies, and the secrets to mask.

Kubernetes does not say which version of a Secret or a ConfigMap a pod got. So each is read before
the pod is created, again when a container has started, and from time to time if it is mounted. Its
digest counts as known only if all these readings agree.

Every value of a Secret that is read goes into the attempt's mask. If a value that the pod got could
not be read, the mask is incomplete, and the pod's log and messages are withheld altogether.
"""

import time
from collections import defaultdict
from collections.abc import Collection
from datetime import datetime
from functools import partial
from typing import Final

from refloat.common.model import Json
from refloat.plan.manifests import at
from refloat.plan.resource_kinds import Kind
from refloat.protocol.events import Dependency
from refloat_executor.attempts.context import AttemptContext
from refloat_executor.backends.kubernetes.client.api import ApiError, retry_api_call
from refloat_executor.backends.kubernetes.client.cluster import Cluster
from refloat_executor.backends.kubernetes.dependencies import references
from refloat_executor.backends.kubernetes.dependencies.config_objects import (
    ABSENT,
    ConfigObject,
    read_config_object,
)
from refloat_executor.backends.kubernetes.dependencies.digests import (
    ROOT_CERTIFICATE,
    cluster_dependency,
    where,
)
from refloat_executor.backends.kubernetes.dependencies.images import (
    image_digest,
    pinned_digest,
    probe_settings,
)
from refloat_executor.backends.kubernetes.dependencies.references import (
    ConfigKind,
    Reference,
    references_in,
)
from refloat_executor.backends.kubernetes.labels import NODE_ID, RUN_UID, STAYS, read_mark
from refloat_executor.backends.kubernetes.pods.status import container_statuses, start_time

_REFRESH_INTERVAL: Final = 5
"""How old, in seconds, a reading of a mounted Secret may be when a piece of a log is copied."""
_QUOTED_LINES: Final = 10
"""How many of the last lines a meter quotes when it finds no metric."""


class DependencyRecorder:
    """The recorder of one attempt. It also serves the attempt's logs as their `Secrets`."""

    def __init__(
        self, cluster: Cluster, attempt: AttemptContext, manifest: Json, kind: Kind
    ) -> None:
        self._cluster, self._attempt, self._manifest = cluster, attempt, manifest
        self._namespace = cluster.namespace_of(manifest)
        self._where = partial(where, namespace=at(manifest, "metadata.namespace"))
        self._in_manifest = references_in(manifest)
        self._written_images = references.WrittenImages(manifest, kind)
        self._waits_for_pods = kind.success != "true"
        """False for a kind that succeeds by existing, whose images do not affect the result."""
        self._digests: dict[Reference, set[str | None]] = defaultdict(set)
        """The distinct digests that the readings of each reference have given."""
        self._objects: dict[Reference, ConfigObject] = {}
        """The last reading of each reference that found the object, or else its first reading."""
        self._images: dict[tuple[str, str | None], str] = {}
        """The `where` of each image that ran, by its name and its digest."""
        self._seen_starts: set[tuple[str, str, datetime]] = set()
        """The pod's uid, the container's name and the time, for each start that has been handled.
        """
        self._refreshed_at = time.monotonic()
        self._is_recorded = False
        self.mask = attempt.mask
        self.withheld: str | None = None
        """If a secret's value could not be read, the reason to show in place of the pods' text."""
        for key, value in references.secret_values_in(manifest):
            self.mask.add(f"the secret {manifest['metadata']['name']}/{key}", value)
        if references.has_unknown_content(manifest):
            attempt.cacheable = False

    async def read_before_create(self) -> None:
        """Take the first reading of each reference in the manifest. Raises Blocked."""
        try:
            if not self._attempt.launched:
                self._add_readings(await self._read(self._in_manifest))
        except ApiError as error:
            raise self._cluster.as_blocked(self._attempt, error, launched=False) from None

    async def note_started_containers(self, pod: Json, mains: Collection[str]) -> bool:
        """Record the image and the references of each container that has newly started.

        Call it before using anything that the pod has written, such as its log. Returns whether any
        container had newly started.
        """
        uid, statuses = pod["metadata"]["uid"], container_statuses(pod)
        starts = {(uid, name, when) for name, s in statuses.items() if (when := start_time(s))}
        new = {name: moment for _, name, moment in starts - self._seen_starts}
        for container, image in self._written_images.in_pod(pod, mains) if new else ():
            if container["name"] in new:
                self._note_image(pod, container, image, statuses[container["name"]])
                used = {"container": container, "volumes": references.volumes_of(pod, container)}
                if references.has_unknown_content(used):
                    self._attempt.cacheable = False
                await self._note_references(references_in(used), new[container["name"]])
        self._seen_starts |= starts
        return bool(new)

    async def refresh(self, older_than: float = _REFRESH_INTERVAL) -> None:
        """Read the mounted objects again, since the kubelet updates them in a running pod."""
        if (now := time.monotonic()) - self._refreshed_at >= older_than:
            mounted = [each for each in self._digests if each.mounted]
            self._add_readings(await retry_api_call(lambda: self._read(mounted)))
            self._refreshed_at = now

    async def record(self, created: Json, cluster: Dependency | None = None) -> None:
        """Add the dependencies to the attempt, once. `created` is the attempt's pod or resource.

        A failed attempt needs them too, because a resume keeps a failure that `allow_failure`
        tolerates.
        """
        if self._is_recorded:
            return
        self._add_readings(
            await retry_api_call(lambda: self._read(self._in_manifest - self._digests.keys()))
        )
        found = [cluster or await cluster_dependency(self._cluster, self._manifest)]
        if (
            self._waits_for_pods and not self._seen_starts
            # If no pod was ever seen, an image's digest is known only if its name is pinned.
        ):
            self._images = {(each, pinned_digest(each)): "" for each in self._written_images.images}
        for (image, digest), place in self._images.items():
            found.append(Dependency(kind="image", name=image, where=place, digest=digest))
        for reference, digests in self._digests.items():
            if reference in self._in_manifest or not self._is_made_for(created, reference):
                # A pod does not start while a required reference is missing, so an ABSENT reading
                # is not what it ran with, unless there is no other.
                had = digests if reference.optional else (digests - {ABSENT} or digests)
                digest = next(iter(had)) if len(had) == 1 else None
                found.append(
                    Dependency(
                        kind=reference.kind,
                        name=reference.label,
                        where=self._where(),
                        digest=digest,
                        made_by=self._maker_of(reference) if digest else "",
                    )
                )
        self._attempt.dependencies += dict.fromkeys(found)
        self._is_recorded = True

    @property
    def readings(self) -> list[list[str]]:
        """Each reference with its digests so far."""
        return sorted([str(key), *sorted(map(str, each))] for key, each in self._digests.items())

    @property
    def has_seen_a_change(self) -> bool:
        return any(len(each) > 1 for each in self._digests.values())

    def withhold_last_lines(self) -> None:
        """If the log is withheld, push its last lines out of what the meter would quote.

        Call it after the last measurement. A meter that finds no metric quotes the last lines that
        it read, and those may hold a secret.
        """
        if self.withheld and self._attempt.meter:
            notice = "\n" * _QUOTED_LINES + f"The last lines are withheld: {self.withheld}.\n"
            self._attempt.meter.feed("refloat", notice.encode())

    def _note_image(self, pod: Json, container: Json, image: str, status: Json) -> None:
        if pinned := pinned_digest(image):
            self._images[image, pinned] = ""
        else:
            place = self._where(**probe_settings(pod, container, self._manifest))
            self._images.setdefault((image, image_digest(status)), place)

    async def _note_references(self, used: set[Reference], started_at: datetime) -> None:
        used = {each for each in used if (each.kind, each.name) != ("config map", ROOT_CERTIFICATE)}
        readings = await retry_api_call(lambda: self._read(used))
        # After an adoption, or for a reference that only the pod has, there is no earlier reading.
        # If the object has changed since the container started, its value is unknown.
        missed = {
            each
            for each, reading in readings.items()
            if each not in self._digests and reading.changed_after(started_at)
        }
        self._add_readings(readings)
        # A required object that every reading found absent must have existed in between.
        missed |= {each for each in used if not each.optional and self._digests[each] == {ABSENT}}
        for reference in missed:
            self._digests[reference].add(None)
            if reference.kind == "secret":
                self.withheld = self.withheld or (
                    f"the secret {reference.name} changed after the pod had started and before the "
                    "executor could read it, so the value that the pod got cannot be hidden"
                )

    async def _read(self, wanted: Collection[Reference]) -> dict[Reference, ConfigObject]:
        objects: set[tuple[ConfigKind, str]] = {(each.kind, each.name) for each in wanted}
        read = {
            key: await read_config_object(self._cluster, self._namespace, *key) for key in objects
        }
        return {each: read[each.kind, each.name] for each in sorted(wanted, key=str)}

    def _add_readings(self, readings: dict[Reference, ConfigObject]) -> None:
        for reference, reading in readings.items():
            keyed_hash = self._attempt.executor.keyed_hash
            self._digests[reference].add(reading.digest(reference, keyed_hash))
            if reading.found or reference not in self._objects:
                self._objects[reference] = reading
            if reference.kind == "secret":
                for key, value in reading.values(reference).items():
                    self.mask.add(f"the secret {reference.name}/{key}", value)
            if reference.kind == "secret" and reading.refused:
                self.withheld = (
                    f"the executor may not read the secret {reference.name}, so it cannot hide its "
                    f"value. Grant the executor `get` on secrets in {self._namespace}"
                )

    def _maker_of(self, reference: Reference) -> str:
        """The node of this run that created the object, if the object goes with the run."""
        found, run_uid = self._objects[reference].found, self._attempt.request.run_uid
        is_ours = found and read_mark(found, RUN_UID) == run_uid and not read_mark(found, STAYS)
        # An operator may copy a resource's marks to the objects that it makes for the resource.
        return (
            read_mark(found, NODE_ID)
            if is_ours and not at(found, "metadata.ownerReferences")
            else ""
        )

    def _is_made_for(self, created: Json, reference: Reference) -> bool:
        """Whether an operator made the object for this resource.

        Such an object follows from the resource and is deleted with it, so it is no dependency.
        """
        metadata = at(self._objects[reference].found, "metadata") or {}
        began = created["metadata"]["creationTimestamp"]
        return bool(metadata.get("ownerReferences") and metadata["creationTimestamp"] >= began)
