import pytest

from tests.support.pipelines import write


@pytest.mark.slow
def test_bad_input_exits_2_and_an_absent_server_3(cli, tmp_path):
    bad = write(tmp_path, "tasks:\n  fit: {command: [a], resources: {memory: 4GB}}")
    assert f"{bad}:2: tasks.fit.resources.memory" in cli("check", bad, code=2).err
    assert not (tmp_path / "home").exists()
    run = cli("run", bad, "--json", code=2).json
    assert (run["state"], run["nodes"], run["problems"][0]["line"]) == ("rejected", [], 2)
    assert "No such file" in cli("check", "absent.yaml", code=2).err
    assert "name=value" in cli("check", bad, "-p", "n", code=2).err
    assert "REFLOAT_BACKEND" in cli("list", code=2, REFLOAT_BACKEND="slurm").err
    assert "KUBECONFIG" in cli("run", bad, "--backend", "kubernetes", code=2).err
    assert "apt install nats-server" in cli("list", code=3, REFLOAT_NATS_SERVER="absent").err
    assert "REFLOAT_NATS_URL" in cli("serve", "retry", code=3).err
