"""Refloat works with the oldest release of each dependency that pyproject.toml allows."""

import re
import shutil
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support.cli import REPOSITORY
from tests.support.install import call, copy_repository, uv_install

TESTS = (
    "integration/cli/test_exit_codes.py::test_check_places_a_mistake_and_makes_no_home",
    "integration/gateway/test_api.py::test_a_submitted_run_is_followed_to_its_end",
    "integration/gateway/test_api.py::test_a_file_is_served_as_it_is_and_a_folder_as_a_tar_archive",
    "integration/gateway/test_auth.py",
    "integration/kubernetes/test_api.py",
    "integration/kubernetes/test_exec.py",
    "integration/operations/test_monitoring.py::test_a_failed_run_is_counted_in_the_metrics",
    "integration/runs/test_azure.py",
    "integration/runs/test_buckets.py::test_files_come_back_as_they_were_stored[gcs]",
    "integration/runs/test_searches.py::test_trials_prints_the_leaderboard_as_a_table_csv_or_json",
    "unit/tuner/test_tuner.py::test_the_seed_alone_decides",
)
"""These are run again with the old releases. Add a test here for each new dependency."""
TOOLS = (
    "gcp-storage-emulator",
    "hypothesis",
    "jsonschema.rs",
    "pytest",
    "pytest-asyncio",
    "pytest-timeout",
)


def lower_bounds():
    """Returns the extras that users install, and a pin to the lower bound of each dependency."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extras = {
        name: each for name, each in project["optional-dependencies"].items() if name != "dev"
    }
    pins = []
    for group in (project["dependencies"], *extras.values()):
        for wanted in map(Requirement, group):
            bounds = [each.version for each in wanted.specifier if each.operator in (">=", "==")]
            assert bounds, f"give {wanted.name} a lower bound in pyproject.toml"
            pins.append(f"{wanted.name}=={bounds[0]}")
    return list(extras), pins


@pytest.mark.slow
def test_refloat_works_with_the_lower_bounds(cli, tmp_path):
    extras, pins = lower_bounds()
    tested = (REPOSITORY / "constraints.txt").read_text()
    tools = re.findall(rf"(?m)^(?:{'|'.join(TOOLS)})==.*", tested)
    source = copy_repository(tmp_path / "source")
    cli.program = uv_install(tmp_path / "env", f"{source}[{','.join(extras)}]", *pins, *tools)

    for name in ("flaky.yaml", "fit.py"):
        shutil.copy(REPOSITORY / "examples" / name, tmp_path)
    assert cli("run", "flaky.yaml", "--json").json["outputs"] == {"slope": 3.0}
    assert "--backend" in cli("run", "--help").out

    # The tests find `refloat` beside their own Python, and nats-server on the PATH.
    python = cli.program.with_name("python")
    # An old release may use what a newer one of its own dependencies has deprecated. The plug-in
    # of anyio does so with pytest.
    options = ["--slow", "-p", "no:anyio", "-W", "ignore::DeprecationWarning"]
    options += [f"--basetemp={tmp_path / 'tests'}", "--tb=short"]
    call(python, "-m", "pytest", *options, *(f"tests/{name}" for name in TESTS), cwd=source)
