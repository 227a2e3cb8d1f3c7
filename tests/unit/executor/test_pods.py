"""The parts of the Kubernetes back end that need no cluster."""

import io
import tarfile
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refloat.common.problems import Invalid
from refloat.config.settings import Settings
from refloat.plan.resource_kinds import Kind
from refloat.protocol.file_trees import list_tree
from refloat_executor.backends.kubernetes.client.log_text import LogDecoder, LogWriter
from refloat_executor.backends.kubernetes.dependencies.images import (
    probe_manifests,
    probe_settings,
    settings_for_any_node,
)
from refloat_executor.backends.kubernetes.dependencies.references import (
    WrittenImages,
    has_unknown_content,
    references_in,
)
from refloat_executor.backends.kubernetes.pods.manifest import pod_manifest
from refloat_executor.backends.kubernetes.pods.status import read_pod
from refloat_executor.masking import Mask
from refloat_executor.storage.archives import BLOCK, Archive, extract
from tests.support.compiling import compile_text, launch_of, request_for
from tests.support.statuses import BEGAN, condition, exited, pod


@pytest.mark.parametrize(
    ("task", "files", "containers"),
    [
        ("command: [a]", {}, ["main"]),
        ("script: a", {}, ["main"]),
        ("script: a, outputs: {n: int}", {}, ["main", "refloat-drain"]),
        ("script: a", {"f": ""}, ["refloat-fill", "main"]),
    ],
)
def test_a_pod_has_only_the_helpers_that_it_needs(task, files, containers):
    compiled = compile_text(
        f"files: {list(files)}\ntasks: {{t: {{image: i, {task}}}}}", files=files
    )
    spec = pod_manifest(request_for(compiled), launch_of(compiled), Settings())["spec"]
    assert [
        each["name"] for each in spec.get("initContainers", []) + spec["containers"]
    ] == containers


def test_an_archive_has_the_length_that_it_promised_and_unpacks_whole(tmp_path):
    source = tmp_path / "source"
    (source / "empty").mkdir(parents=True)
    (source / ("long é " * 30)).write_bytes(b"x" * 700_001)
    archive = Archive(list_tree({"outputs/a": source}))
    data = b"".join(archive.pieces())
    assert len(data) == archive.blocks * BLOCK
    extract(io.BytesIO(data), tmp_path, "outputs")
    assert (tmp_path / "outputs/a" / ("long é " * 30)).stat().st_size == 700_001
    assert (tmp_path / "outputs/a/empty").is_dir()
    with pytest.raises(tarfile.TarError):
        extract(io.BytesIO(data[:1024]), tmp_path, "outputs")


@pytest.mark.parametrize(
    ("name", "kind", "link"),
    [
        ("outputs/../../escaped", tarfile.REGTYPE, ""),
        ("log", tarfile.REGTYPE, ""),
        ("{tmp}/escaped", tarfile.REGTYPE, ""),
        ("outputs/link", tarfile.SYMTYPE, "../.."),
        ("outputs/link", tarfile.LNKTYPE, "../secret"),
        ("outputs/pipe", tarfile.FIFOTYPE, ""),
    ],
)
def test_no_entry_lands_outside_its_folder(tmp_path, name, kind, link):
    (tmp_path / "secret").touch()
    entry = tarfile.TarInfo(name.format(tmp=tmp_path))
    entry.type, entry.linkname = kind, link
    with pytest.raises(Invalid):
        extract(io.BytesIO(entry.tobuf() + bytes(1024)), tmp_path / "attempt", "outputs")
    assert [path.name for path in tmp_path.rglob("*") if not path.is_dir()] == ["secret"]


@given(st.lists(st.tuples(st.booleans(), st.text("a \r", max_size=4)), max_size=8), st.data())
def test_a_log_is_whole_wherever_its_stream_breaks(lines, data):
    stream, tick = b"", 0
    for later, text in lines:
        tick += later
        stream += f"2030-01-01T00:00:00.{tick:09}Z {text}\n".encode()
    file = io.BytesIO()
    log = LogDecoder(file.write)
    for end in [*data.draw(st.lists(st.integers(0, len(stream)), max_size=3)), len(stream)]:
        log.restart()
        middle = data.draw(st.integers(0, end))
        log.feed(stream[:middle])
        log.feed(stream[middle:end])
    assert file.getvalue().decode() == "".join(f"{text}\n" for _, text in lines)


@pytest.mark.parametrize(
    ("label", "expected"), [("", b"a *** b\n***\n"), ("[p] ", b"[p] a *** b\n[p] ***\n")]
)
@given(st.data())
def test_a_secret_is_hidden_wherever_its_stream_breaks(label, expected, data):
    lines = ["a hunter2 b", "ab", "cd"]
    stream = "".join(f"2030-01-01T00:00:0{n}Z {line}\n" for n, line in enumerate(lines)).encode()
    file, secrets = io.BytesIO(), SimpleNamespace(mask=Mask(), withheld=None)
    secrets.mask.add("a password", b"hunter2")
    secrets.mask.add("lines that are too short to hide alone", b"ab\ncd")
    writer = LogWriter(file.write, secrets, label)
    log = LogDecoder(writer.write)
    for end in [*data.draw(st.lists(st.integers(0, len(stream)), max_size=3)), len(stream)]:
        log.restart()
        log.feed(stream[:end])
    writer.end(complete=True)
    assert file.getvalue() == expected


def deleted(at, grace):
    return {"deletionTimestamp": f"2030-01-01T00:{at}Z", "deletionGracePeriodSeconds": grace}


def disrupted(reason, at):
    found = condition("DisruptionTarget", "True", reason)
    return {"conditions": [found | {"lastTransitionTime": f"2030-01-01T00:{at}Z"}]}


@pytest.mark.parametrize(
    ("metadata", "status", "before", "trusted"),
    [
        (deleted("01:10", 30), {}, {"running": {"startedAt": BEGAN}}, False),
        (deleted("01:31", 30), {}, None, False),
        (deleted("01:31", 30), {}, exited(0, "Completed"), True),
        (deleted("05:00", 30), {}, None, True),
        (deleted("05:00", 0), {}, None, False),
        (deleted("05:00", 0), disrupted("EvictionByEvictionAPI", "00:30"), None, False),
        (deleted("05:00", 0), disrupted("EvictionByEvictionAPI", "04:30"), None, True),
        ({}, disrupted("TerminationByKubelet", "04:30"), None, False),
        ({}, {"reason": "DeadlineExceeded"}, exited(0, "Completed"), False),
    ],
)
def test_an_exit_with_0_is_trusted_only_if_it_certainly_came_first(
    metadata, status, before, trusted
):
    """The container ends at 01:00."""
    found = pod(exited(0, "Completed"), "Succeeded", **status)
    found["metadata"] |= metadata
    view = read_pod(found, before_deletion=before and pod(before))
    assert (view.disruption is not None, view.may_be_cut_short) == (True, not trusted)


@pytest.fixture
def written():
    """A manifest of an unknown kind, with one container of the user's and one of Refloat's."""
    main = {
        "name": "main",
        "image": "fit:1",
        "env": [
            {"valueFrom": {"configMapKeyRef": {"name": "c", "key": "k"}}},
            {"valueFrom": {"secretKeyRef": {"name": "{{inputs.parameters.s}}", "key": "k"}}},
        ],
    }
    helper = {"name": "refloat-drain", "image": "h", "envFrom": [{"secretRef": {"name": "bucket"}}]}
    spec = {
        "containers": [main, helper],
        "imagePullSecrets": [{"name": "registry"}],
        "volumes": [{"name": "v", "projected": {"sources": [{"secret": {"name": "s"}}]}}],
    }
    return {"spec": {"workers": [{"spec": spec}]}}


def test_secrets_and_config_maps_are_found_in_a_manifest_of_any_kind(written):
    assert {(r.kind, r.label) for r in references_in(written)} == {
        ("config map", "c/k"),
        ("secret", "s"),
    }


def test_only_a_volume_that_refloat_cannot_read_has_unknown_content(written):
    assert not has_unknown_content(written)
    assert has_unknown_content({"volumes": [{"name": "v", "nfs": {"path": "/"}}]})


def test_only_the_users_images_count_and_by_the_names_that_the_user_wrote(written):
    main, helper = written["spec"]["workers"][0]["spec"]["containers"]
    admitted = [main | {"image": "fit@sha256:1"}, helper, {"name": "mesh", "image": "proxy:1"}]
    own = WrittenImages(written, Kind("", "Any")).in_pod({"spec": {"containers": admitted}}, [])
    assert [image for _, image in own] == ["fit:1"]


def test_a_probe_asks_for_no_device_and_turns_to_any_node_with_a_fresh_pull():
    limits = {"nvidia.com/gpu": "1", "memory": "1Gi"}
    main = {"command": ["fit"], "imagePullPolicy": "IfNotPresent", "resources": {"limits": limits}}
    spec = {"nodeName": "gpu-1", "nodeSelector": {"pool": "gpu"}, "containers": [main]}
    ran = {"metadata": {"labels": {"team": "a", "job-name": "j"}}, "spec": spec}
    settings = probe_settings(ran, main, {"metadata": {"labels": {"team": "a"}}})
    probes = list(probe_manifests("fit:1", settings, {}))
    assert all(each["spec"]["nodeSelector"] == {"pool": "gpu"} for each in probes)
    assert not any(word in repr(probes) for word in ("nvidia", "gpu-1", "job-name", "'fit'"))
    anywhere = next(probe_manifests("fit:1", settings_for_any_node(settings), {}))["spec"]
    assert "nodeSelector" not in anywhere
    assert anywhere["containers"][0]["imagePullPolicy"] == "Always"
    assert settings_for_any_node(settings_for_any_node(settings)) is None
