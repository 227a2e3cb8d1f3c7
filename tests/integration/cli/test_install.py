"""Refloat works when it is installed from a wheel or from a git URL."""

import shutil

import pytest

from tests.support.cli import REPOSITORY
from tests.support.install import call, copy_repository, pip_install


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


def run_example(cli, program):
    for name in ("flaky.yaml", "fit.py"):
        shutil.copy(REPOSITORY / "examples" / name, cli.folder)
    cli.program = program
    assert cli("run", "flaky.yaml", "--json").json["outputs"] == {"slope": 3.0}
    where = call(program.with_name("python"), "-c", "import refloat; print(refloat.__file__)")
    assert where.startswith(str(program.parents[1]))
    [shipped] = program.parents[1].glob("lib/*/site-packages/refloat_gateway/dashboard")
    assert files_in(shipped) == files_in(REPOSITORY / "services/gateway/refloat_gateway/dashboard")


@pytest.mark.slow
def test_a_wheel_runs_an_example(cli, installed):
    run_example(cli, installed)


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), ("gs", "gcs"), ("az", "azure")])
def test_a_store_without_its_extra_is_refused_before_a_run_begins(cli, installed, scheme, extra):
    cli.program = installed
    refused = cli(
        "run", REPOSITORY / "examples/flaky.yaml", code=2, REFLOAT_STORE=f"{scheme}://runs"
    )
    assert "REFLOAT_STORE" in refused.err and f"pip install 'refloat[{extra}]'" in refused.err
    assert cli("list", "--json").json["runs"] == []


@pytest.mark.slow
def test_an_install_from_git_runs_an_example(cli, installed, tmp_path):
    url = f"git+{copy_repository(tmp_path / 'origin').as_uri()}"
    program = pip_install(tmp_path / "env", "--no-deps", url)
    shutil.rmtree(tmp_path / "origin")
    # The same metadata gave the wheel its dependencies, so this install reuses those.
    [theirs], [ours] = (
        path.parents[1].glob("lib/*/site-packages") for path in (installed, program)
    )
    (ours / "borrowed.pth").write_text(str(theirs))
    run_example(cli, program)
