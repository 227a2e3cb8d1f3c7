"""Where the executor may go for one of several projects, however a place is written."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from refloat.common.problems import Invalid
from refloat.config.operator_file import OperatorConfig
from refloat.config.teams import Project
from refloat_executor.storage import external_artifacts, stored_pipelines
from refloat_executor.storage.bounds import Bounds
from refloat_executor.storage.store import open_store

CONFIG = OperatorConfig(projects={"default": Project(), "a": Project(buckets=["s3://raw/a"])})


def bounds_in(store, home):
    return Bounds("a", open_store(f"{store}/projects/a", home), open_store(store, home), CONFIG)


def is_allowed(check, uri):
    try:
        check(uri)
    except Invalid:
        return False
    return True


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("s3://raw/a/x.csv", True),
        ("s3://raw/a/*.csv", True),
        ("s3://raw/ab/x.csv", False),
        ("s3://raw/a*/x.csv", False),
        ("s3://raw/a/../b/x.csv", False),
        ("s3://raw/a/*/../../b", False),
        ("s3://raw", False),
        ("gs://raw/a/x.csv", False),
    ],
)
def test_only_the_listed_buckets_are_open(tmp_path, uri, expected):
    assert is_allowed(bounds_in(str(tmp_path), tmp_path).check_bucket, uri) == expected


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        ("/projects/a/shared/content/1", True),
        ("/projects/ab/shared/content/1", False),
        ("/projects/a/../b/shared/content/1", False),
        ("//projects/b/shared/content/1", False),
        ("/shared/content/1", False),
    ],
)
def test_only_its_own_part_of_the_store_is_open(tmp_path, place, expected):
    bounds = bounds_in(str(tmp_path / "store"), tmp_path)
    assert is_allowed(bounds.check_artifact, bounds.whole.url + place) == expected


@pytest.mark.parametrize("path", ["//etc/passwd", "/../b/x", "/x/../../b/x"])
def test_no_key_leads_out_of_a_store(tmp_path, path):
    store = open_store(str(tmp_path / "store"), tmp_path)
    assert store.key_of(f"{store.url}/x/y") == "x/y"
    assert store.key_of(store.url + path) is None


def test_a_removed_projects_files_stay_closed(tmp_path):
    store = open_store(str(tmp_path), tmp_path)
    alone = Bounds("default", store, store, OperatorConfig())
    for check in (alone.check_artifact, alone.check_bucket):
        assert is_allowed(check, f"{store.url}/shared/content/1")
        assert not is_allowed(check, f"{store.url}/projects/gone/shared/content/1")


def alone_in(url):
    store = SimpleNamespace(url=url)
    return Bounds("default", store, store, OperatorConfig())


@pytest.mark.parametrize("place", ["s3://b", "s3://b/*", "s3://b/store", "minio://b/s*/x"])
def test_only_a_single_project_may_name_a_place_around_the_store(place):
    alone = alone_in("s3://b/store")
    assert is_allowed(alone.check_bucket, place)
    several = OperatorConfig(projects={"default": Project(buckets=["s3://b"]), "a": Project()})
    assert not is_allowed(replace(alone, config=several).check_bucket, place)


@pytest.mark.parametrize(
    ("store", "expected"),
    [
        ("s3://b/store", ["a.csv", "projects/gone/x", "stores/x"]),
        ("s3://b", ["a.csv", "store/x", "stores/x"]),
    ],
)
def test_the_stores_files_are_left_out_of_a_place_around_it(store, expected, monkeypatch):
    bounds, files = alone_in(store), MemoryFileSystem(skip_instance_cache=True)
    files.store, files.pseudo_dirs = {}, [""]
    files.pipe({f"/b/{name}": b"1" for name in ("a.csv", "store/x", "stores/x", "projects/gone/x")})
    monkeypatch.setattr(external_artifacts, "open_bucket", lambda uri: (files, "/b"))
    assert sorted(external_artifacts._objects("s3://b", bounds.own)[2]) == expected
    found = [(f"s3:/{name}", 1, "") for name in files.store]
    monkeypatch.setattr(stored_pipelines, "_in_bucket", lambda pattern: iter(found))
    request = SimpleNamespace(action="list", pattern="s3://b/**")
    listing = stored_pipelines.handle(request, None, bounds, may_read_folders=False)
    assert [uri.removeprefix("s3://b/") for uri, *_ in listing.files] == expected


def test_nothing_is_written_into_the_store():
    check = alone_in("abfss://b@account.dfs.core.windows.net/store").check_writable
    assert not is_allowed(check, "az://b//store/x")
    assert is_allowed(check, "az://b/stores/x") and is_allowed(check, "s3://b/store/x")
