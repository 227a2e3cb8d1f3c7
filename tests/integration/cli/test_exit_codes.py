"""Bad input exits with 2 and an absent server with 3, each with a message that names the fix."""

import pytest

from tests.support.pipelines import write

pytestmark = pytest.mark.slow


@pytest.fixture
def bad(tmp_path):
    """A pipeline with a mistake on its second line."""
    return write(tmp_path, "tasks:\n  fit: {command: [a], resources: {memory: 4GB}}")


def test_check_places_a_mistake_and_makes_no_home(cli, bad, tmp_path):
    assert f"{bad}:2: tasks.fit.resources.memory" in cli("check", bad, code=2).err
    assert not (tmp_path / "home").exists()


def test_a_rejected_run_exits_2(cli, bad):
    run = cli("run", bad, "--json", code=2).json
    assert (run["state"], run["nodes"], run["problems"][0]["line"]) == ("rejected", [], 2)


def test_a_missing_file_or_a_malformed_parameter_exits_2(cli, bad):
    assert "No such file" in cli("check", "absent.yaml", code=2).err
    assert "name=value" in cli("check", bad, "-p", "n", code=2).err


def test_an_unknown_or_unconfigured_back_end_exits_2(cli, bad):
    assert "REFLOAT_BACKEND" in cli("list", code=2, REFLOAT_BACKEND="slurm").err
    assert "KUBECONFIG" in cli("run", bad, "--backend", "kubernetes", code=2).err


def test_an_absent_server_exits_3(cli):
    assert "apt install nats-server" in cli("list", code=3, REFLOAT_NATS_SERVER="absent").err
    assert "REFLOAT_NATS_URL" in cli("serve", "retry", code=3).err
