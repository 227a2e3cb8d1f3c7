"""What is refused before anything runs, with its line of Python."""

import textwrap
from pathlib import Path

import pytest

from refloat import Refused
from refloat.client.loading import load
from refloat_compiler.compile import compile_source

EXAMPLE = Path(__file__).parents[3] / "examples/flyte_ray.py"
SIZES = """\
from flytekit import *
from kubernetes.client import V1Container, V1PodSpec, V1ResourceRequirements

sizes = V1ResourceRequirements(limits={"memory": "1GB"})
pod = PodTemplate(V1PodSpec(containers=[V1Container(name="primary", resources=sizes)]))

@task(pod_template=pod, shared_memory="2GB")
def first(): ...

@task(requests=Resources(cpu="1", mem="3GB"))
def only_in_dynamic(): ...

@dynamic
def later():
    only_in_dynamic().with_overrides(limits=Resources(mem="4GB"))

@workflow
def flow():
    first().with_overrides(requests=Resources(ephemeral_storage="5GB"))
    later()
"""

pytestmark = pytest.mark.slow


def problems(loaded, backend):
    return compile_source(
        loaded.source, backend=backend, codebase=loaded.codebase.codebase
    ).problems


def test_a_ray_workers_4gb_is_refused_on_both_back_ends(tmp_path):
    (file := tmp_path / "flyte_ray.py").write_text(EXAMPLE.read_text())
    loaded = load(file)
    for backend in ("process", "kubernetes"):
        found = problems(loaded, backend)[0]
        assert '"4GB"' in file.read_text().splitlines()[found.line - 1]
        assert (found.file, found.message) == (file.name, "'4GB' is not a Kubernetes quantity")
        assert "4G (powers of 1000) or 4Gi" in found.fix


def test_the_same_mistake_is_found_wherever_a_size_is_written(tmp_path):
    (file := tmp_path / "sizes.py").write_text(SIZES)
    found = [(each.line, each.message[1:4]) for each in problems(load(file), "process")]
    assert found == [(4, "1GB"), (7, "2GB"), (10, "3GB"), (15, "4GB"), (19, "5GB")]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("@eager\nasync def t(): ...", "is @eager"),
        ("@reference_task('p', 'd', 't', 'v')\ndef t(): ...", "is a reference"),
        (
            "from flytekit.sensor.file_sensor import FileSensor\ns = FileSensor('s')\n"
            "def t(): s(path='x')",
            "connector",
        ),
        ("import flyte", "Flyte 2"),
    ],
)
def test_what_needs_a_flyte_server_is_refused_by_name(tmp_path, body, words):
    text = f"from flytekit import *\n{textwrap.dedent(body)}\n@workflow\ndef flow():\n    t()\n"
    (file := tmp_path / "flow.py").write_text(text)
    with pytest.raises(Refused, match=words):
        load(f"{file}:t" if "eager" in body else file)


@pytest.mark.parametrize(
    ("config", "backend", "words"),
    [
        ("PyTorch(num_workers=1)", "kubernetes", "default image has no PyTorch"),
        (
            "PyTorch(Master('a'), Worker('a', replicas=1, restart_policy=RestartPolicy.ALWAYS))",
            "kubernetes",
            "would never end",
        ),
        ("PyTorch(worker=Worker(replicas=1, limits=Resources(mem='4GB')))", "process", "'4GB'"),
    ],
)
def test_a_pytorch_job_that_could_not_succeed_is_refused(tmp_path, config, backend, words):
    head = "from flytekitplugins.kfpytorch import *\nfrom flytekit import Resources, task\n"
    (file := tmp_path / "fit.py").write_text(f"{head}@task(task_config={config})\ndef fit(): ...")
    [found] = problems(load(Path(f"{file}:fit")), backend)
    assert (found.line, words in found.message) == (3, True)
