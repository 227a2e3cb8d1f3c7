"""What the cluster refuses: at submission, and when the policy arrives in the middle of a run."""

import asyncio
import json

import pytest

from tests.support import crds
from tests.support.kubernetes import job, manifest
from tests.support.pipelines import verdicts, write
from tests.support.waiting import eventually

pytestmark = pytest.mark.cluster

GATED = {"script": "echo holding; until [ -e /tmp/gate ]; do sleep 0.1; done"}
LAST = {"command": ["true"], "resources": {"memory": "200Mi"}, "retry": 50}
ADMISSION = "admissionregistration.k8s.io/v1"
POD_RIGHTS = {
    "apiGroups": [""],
    "resources": ["pods", "pods/log", "events"],
    "verbs": ["get", "list", "watch", "delete"],
}


def pipeline(**tasks):
    return {"defaults": {"image": "python:3.11"}, "tasks": tasks}


async def limit_range(cluster):
    await cluster.apply(
        manifest(
            "v1",
            "LimitRange",
            "r",
            spec={"limits": [{"type": "Container", "max": {"memory": "100Mi"}}]},
        )
    )


async def admission_policy(cluster):
    selector, rules = cluster.admission_scope()
    spec = {"matchConstraints": {"resourceRules": rules, "namespaceSelector": selector}}
    spec["validations"] = [
        {"expression": "'team' in object.metadata.labels", "message": "name your team"}
    ]
    binding = {"policyName": cluster.namespace, "validationActions": ["Deny"]}
    await cluster.apply(
        manifest(ADMISSION, "ValidatingAdmissionPolicy", cluster.namespace, spec=spec),
        manifest(ADMISSION, "ValidatingAdmissionPolicyBinding", cluster.namespace, spec=binding),
    )


async def wait_until_enforced(cluster):
    """Admission learns of a new policy a moment after it is stored."""
    probe = {
        "containers": [{"name": "c", "image": "i", "resources": {"limits": {"memory": "200Mi"}}}]
    }

    async def refuses():
        try:
            await cluster.do(
                "create",
                "--dry-run=server",
                "-f",
                "-",
                body=manifest("v1", "Pod", "probe", spec=probe),
            )
        except AssertionError:
            return True

    await eventually(refuses)


@pytest.mark.parametrize(
    ("policy", "rule", "quoted"),
    [
        (lambda cluster: cluster.quota(requests_memory="100Mi"), "quota-too-small", "200Mi"),
        (lambda cluster: cluster.quota(limits_cpu="4"), "quota-needs-resources", "limits.cpu"),
        (limit_range, "limit-range", "100Mi"),
        (lambda cluster: cluster.restrict(), "pod-security", "runAsUser=0"),
        (admission_policy, "policy-denied", "name your team"),
    ],
)
async def test_a_policy_that_no_wait_can_satisfy(refloat, cluster, policy, rule, quoted):
    root = {"securityContext": {"runAsUser": 0}}
    container = root | {"resources": {"limits": {"memory": "200Mi"}}}
    in_job = {"resource": job("true", container=container), "retry": 50}
    source = pipeline(
        first=GATED,
        last={**LAST, "pod": root, "after": "first"},
        in_job={**in_job, "after": "first"},
    )
    run_id = await refloat.submit(source)
    await refloat.printed(run_id, "first", "holding")
    await policy(cluster)
    await wait_until_enforced(cluster)

    rejected = await refloat.run(source)
    assert (rejected.state, rejected.nodes) == ("rejected", [])
    assert {"tasks.last", "tasks.in_job.resource.spec.template"} <= {
        p.path for p in rejected.problems if quoted in p.message
    }

    await cluster.do("exec", await cluster.pod_of("first"), "--", "touch", "/tmp/gate")
    run = await refloat.wait(run_id)
    assert verdicts(run.node("last")) == verdicts(run.node("in_job")) == [("fatal", rule)]
    assert quoted in run.cause.message


async def test_a_permission_that_is_withdrawn_fails_a_node_and_rejects_the_next_run(
    start, runner, cluster, tmp_path, monkeypatch
):
    runner.configure(grace={"rbac-denied": 1})
    token = await cluster.account_token(POD_RIGHTS, POD_RIGHTS | {"verbs": ["create"]})
    monkeypatch.setenv("KUBECONFIG", cluster.kubeconfig_via(tmp_path, token=token))
    await start()
    source = pipeline(first=GATED, last={**LAST, "after": "first"})
    run_id = await runner.submit(source)
    await runner.printed(run_id, "first", "holding")
    await cluster.account_token(POD_RIGHTS)
    await cluster.do("exec", await cluster.pod_of("first"), "--", "touch", "/tmp/gate")
    assert verdicts((await runner.wait(run_id)).node("last")) == [("fatal", "rbac-denied")]
    rejected = await runner.run(source)
    assert rejected.state == "rejected"
    assert "operator must grant" in rejected.problems[0].fix


async def test_a_full_quota_and_a_webhook_that_is_down_are_waited_out(refloat, cluster):
    await cluster.quota(pods="1")
    blocker = await refloat.submit(pipeline(first=GATED))
    await refloat.printed(blocker, "first", "holding")
    run_id = await refloat.submit(pipeline(last=LAST))
    await refloat.until(run_id, "FailureJudged", verdict="wait", rule="quota-full")
    selector, rules = cluster.admission_scope()
    hook = {
        "name": "check.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "rules": rules,
    }
    hook |= {
        "namespaceSelector": selector,
        "clientConfig": {"service": {"name": "absent", "namespace": cluster.namespace}},
    }
    await cluster.apply(
        manifest(ADMISSION, "ValidatingWebhookConfiguration", cluster.namespace, webhooks=[hook])
    )
    await refloat.until(run_id, "FailureJudged", verdict="wait", rule="webhook-down")
    await cluster.do("delete", "validatingwebhookconfiguration", cluster.namespace)
    await refloat.client.cancel(blocker)
    assert verdicts((await refloat.wait(run_id)).node("last")) == [None]


async def test_an_unknown_kind(refloat, cluster):
    group = f"{cluster.namespace}.example.com"
    refloat.configure(allow={"kinds": ["default", "Gadget"]}, grace={"kind-unknown": 1})
    gadget = {
        "resource": {"apiVersion": f"{group}/v1", "kind": "Gadget"},
        "success": True,
        "after": "first",
    }
    source = pipeline(first=GATED, last=gadget)
    [problem] = (await refloat.run(source)).problems
    assert problem.message == f"the cluster has no kind Gadget in {group}/v1"

    await crds.install(cluster, "Gadget", group)
    [problem] = (await refloat.run(json.dumps(source).replace("/v1", "/v2"))).problems
    assert problem.message == f"the cluster serves Gadget as {group}/v1, not as {group}/v2"
    run_id = await refloat.submit(source)
    await refloat.printed(run_id, "first", "holding")
    await cluster.do("delete", "crd", f"gadgets.{group}")
    await cluster.do("exec", await cluster.pod_of("first"), "--", "touch", "/tmp/gate")
    assert verdicts((await refloat.wait(run_id)).node("last")) == [("fatal", "kind-unknown")]


async def test_the_operators_file_limits_namespaces(refloat, cluster):
    elsewhere = job("true") | {"metadata": {"namespace": "default"}}
    [problem] = (await refloat.run(pipeline(t={"resource": elsewhere}))).problems
    assert (problem.path, "allow.namespaces" in problem.fix) == (
        "tasks.t.resource.metadata.namespace",
        True,
    )


async def test_a_limit_on_accounts_applies_to_a_run_that_has_started(refloat, cluster):
    as_default = {**LAST, "pod": {"serviceAccountName": "default"}, "after": "first"}
    run_id = await refloat.submit(pipeline(first=GATED, last=as_default))
    await refloat.printed(run_id, "first", "holding")
    refloat.configure(allow={"service_accounts": ["trainer"]})
    await cluster.do("exec", await cluster.pod_of("first"), "--", "touch", "/tmp/gate")
    assert verdicts((await refloat.wait(run_id)).node("last")) == [("fatal", "not-allowed")]


async def test_what_an_earlier_node_creates_does_not_reject_the_run(refloat, cluster):
    refloat.configure(allow={"kinds": ["ServiceAccount"]})
    last = {**LAST, "pod": {"serviceAccountName": "trainer"}}
    [problem] = (await refloat.run(pipeline(last=last))).problems
    assert 'serviceaccount "trainer" not found' in problem.message
    account = {"resource": manifest("v1", "ServiceAccount", "trainer")}
    run = await refloat.run(pipeline(account=account, last={**last, "after": "account"}))
    assert run.state == "succeeded"
    assert [each["metadata"]["name"] for each in cluster.get("serviceaccounts")] == ["default"]


async def test_check_finds_a_typo_beside_a_value_that_is_not_known_yet(
    start, cli, cluster, nats, tmp_path
):
    path = write(
        tmp_path,
        """\
        tasks:
          count: {image: "python:3.11", command: [count], outputs: {n: int}}
          last:
            resource:
              apiVersion: batch/v1
              kind: Job
              spec:
                completions: ${{ tasks.count.outputs.n }}
                template:
                  spec:
                    containers:
                      - name: main
                        image: python:3.11
                        comand: [echo, "${{ tasks.count.outputs.n }}"]
        """,
    )
    expected = [("tasks.last.resource.spec.template.spec.containers[0].comand", 14)]
    assert cli("check", path, "--json").json["valid"]
    await start("executor")
    for command, env in (
        ("check --cluster", {}),
        ("check --cluster", {"REFLOAT_NATS_URL": nats.url, "KUBECONFIG": "none"}),
        ("submit", {}),
    ):
        done = await asyncio.to_thread(cli, *command.split(), path, "--json", code=2, **env)
        assert [(p["path"], p["line"]) for p in done.json["problems"]] == expected
    path.write_text(path.read_text().replace("comand", "command"))
    assert cli("check", "--cluster", path, "--json").json["valid"]
    assert cluster.get("jobs") == []
