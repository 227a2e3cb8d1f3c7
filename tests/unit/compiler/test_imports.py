"""An import that no executor could fetch is refused at submission, if a task would open it."""

import sys

import pytest

from refloat_compiler.compile import compile_source
from tests.support.kfp import compiled

IMAGE = "oci://registry.invalid/model"


def problems(pipeline, **params):
    return compile_source(compiled(pipeline), params).problems


@pytest.mark.parametrize(
    ("scheme", "package", "extra"),
    [
        ("s3", "s3fs", "s3"),
        ("minio", "s3fs", "s3"),
        ("gs", "gcsfs", "gcs"),
        ("az", "adlfs", "azure"),
        ("abfss", "adlfs", "azure"),
    ],
)
def test_a_missing_extra_is_named(monkeypatch, scheme, package, extra):
    uri = f"{scheme}://bucket/data"
    assert not problems("keeping:imports", uri=uri)
    monkeypatch.setitem(sys.modules, package, None)
    [problem] = problems("keeping:imports", uri=uri)
    assert problem.message == f"cannot fetch {uri}: {scheme}:// needs the package {package}"
    assert f"pip install 'refloat[{extra}]'" in problem.fix


@pytest.mark.parametrize("pipeline", ["keeping:imports", "imports:nested", "imports:in_a_loop"])
def test_an_image_is_refused_at_the_task_that_opens_it(pipeline):
    [problem] = problems(pipeline, uri=IMAGE)
    assert problem.message == f"cannot fetch {IMAGE}: Refloat cannot unpack an image"
    assert problem.path.endswith("dag.tasks.read") and problem.line


def test_an_image_is_accepted_if_no_task_will_open_it():
    assert not problems("imports:only_named", uri=IMAGE)
    assert not problems("imports:if_wanted", uri=IMAGE, wanted=False)
    assert problems("imports:if_wanted", uri=IMAGE, wanted=True)


@pytest.mark.parametrize(
    ("uri", "words"), [("OCI://r.invalid/m", "OCI:// is not known"), ("gs://", "names no bucket")]
)
def test_a_uri_that_leads_nowhere_is_refused(uri, words):
    [problem] = problems("keeping:imports", uri=uri)
    assert words in problem.message
