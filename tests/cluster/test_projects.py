"""Two projects on one executor, each with a namespace of its own."""

import pytest

from refloat import Client
from tests.support.kubernetes import Cluster, job, manifest
from tests.support.pipelines import Runner

pytestmark = pytest.mark.cluster

LOOKS = """
    tasks:
      t:
        image: python:3.11
        env: {WORD: {secret: word, key: value}}
        script: |
          cp /var/run/secrets/kubernetes.io/serviceaccount/namespace "$REFLOAT_OUTPUTS/where"
          echo ${#WORD}
        outputs: {where: path}
        cache: true
"""


@pytest.fixture
def other(cluster):
    other = Cluster(cluster.kubeconfig)
    yield other
    other.close()


async def test_a_project_has_its_own_namespace_and_cannot_name_anothers(
    cluster, other, start, runner, nats, tmp_path
):
    runner.configure(
        allow={"service_accounts": ["trainer"]},
        projects={"vision": {"namespace": other.namespace, "service_accounts": []}},
    )
    for each, word in ((cluster, "four"), (other, "eleven-long")):
        await each.do("create", "secret", "generic", "word", f"--from-literal=value={word}")
    await start()
    async with Client(nats.url, project="vision") as client:
        vision = Runner(client, tmp_path)
        for user, place, length in ((runner, cluster, 4), (vision, other, 11)):
            run = await user.run(LOOKS)
            assert (run.state, await user.log(run, "t")) == ("succeeded", f"{length}\n"), run
            where = await user.client.download(run.run_id, "t", "where", tmp_path / str(length))
            assert where.read_text() == place.namespace

        task = {"image": "python:3.11", "script": "true"}
        elsewhere = manifest("v1", "PersistentVolumeClaim", "x", spec={})
        elsewhere["metadata"]["namespace"] = cluster.namespace
        for body, said in (
            (task | {"pod": {"spec": {"serviceAccountName": "trainer"}}}, "service account"),
            ({"resource": elsewhere}, "namespace"),
        ):
            run = await vision.run({"tasks": {"t": body}})
            assert (run.state, said in run.problems[0].message) == ("rejected", True), run

        # The account is checked as the manifest has it, where an artifact has become its URI.
        named = job("true")
        named["spec"]["template"]["spec"]["serviceAccountName"] = "${{ params.p }}"
        source = {
            "params": {"p": {"type": "path"}},
            "tasks": {"t": {"resource": named}},
        }
        run = await vision.run(source, {"p": {"type": "path", "uri": "trainer", "metadata": {}}})
        assert "may not use the service account" in (run.cause or run.problems[0]).message
        await other.wait_until_empty()
