"""The parts of the Kubernetes back end that need no cluster."""

import io
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refloat.problems import Invalid
from refloat.settings import Settings
from refloat_executor.archives import BLOCK, Archive, extract
from refloat_executor.kubernetes.logs import LogCopy
from refloat_executor.kubernetes.manifest import pod_manifest
from tests.support.compiling import compile_text, launch_of, request_for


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
    archive = Archive({"outputs/a": source})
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
    log = LogCopy(file.write)
    for end in [*data.draw(st.lists(st.integers(0, len(stream)), max_size=3)), len(stream)]:
        log.restart()
        middle = data.draw(st.integers(0, end))
        log.feed(stream[:middle])
        log.feed(stream[middle:end])
    assert file.getvalue().decode() == "".join(f"{text}\n" for _, text in lines)
