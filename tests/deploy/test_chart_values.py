"""What the chart makes of its values, without installing it."""

import pytest

from refloat.config.operator_file import OperatorConfig
from tests.support.deploy import SERVICES, rendered

pytestmark = [pytest.mark.docker, pytest.mark.cluster]


def deployments(objects):
    return {d["metadata"]["name"].removeprefix("refloat-"): d for d in objects["Deployment"]}


def test_every_service_is_deployed_with_probes_and_limits(tmp_path):
    objects = rendered(tmp_path)
    assert set(deployments(objects)) == SERVICES
    for workload in objects["Deployment"] + objects["StatefulSet"]:
        pod = workload["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        assert {"startupProbe", "readinessProbe", "livenessProbe"} <= set(container)
        assert set(container["resources"]["limits"]) == {"cpu", "memory"}
        assert pod["automountServiceAccountToken"] == (container["name"] == "executor")


def test_the_defaults_are_safe(tmp_path):
    objects = rendered(tmp_path)
    assert all(each["spec"]["strategy"]["type"] == "Recreate" for each in objects["Deployment"])
    assert any(
        "sync_interval: always" in c["data"].get("nats.conf", "") for c in objects["ConfigMap"]
    )
    reads = {"apiGroups": [""], "resources": ["secrets", "configmaps"], "verbs": ["get"]}
    assert reads in objects["Role"][0]["rules"]
    for level, values in (("baseline", {}), ("restricted", {"podSecurity": "restricted"})):
        (namespace,) = rendered(tmp_path, tasks=values)["Namespace"]
        assert namespace["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] == level


@pytest.mark.parametrize(
    ("options", "values", "user"),
    [
        ((), {}, 10001),
        ((), {"userId": 1000680000}, 1000680000),
        ((), {"userId": None}, None),
        (("--api-versions=security.openshift.io/v1",), {}, None),
    ],
)
def test_the_user_is_left_to_a_cluster_that_assigns_one(tmp_path, options, values, user):
    objects = rendered(tmp_path, *options, **values)
    for workload in objects["Deployment"] + objects["StatefulSet"]:
        security = workload["spec"]["template"]["spec"]["securityContext"]
        assert [security.get(key) for key in ("runAsUser", "runAsGroup", "fsGroup")] == [user] * 3
        assert security["runAsNonRoot"]


def test_the_role_creates_just_the_kinds_that_runs_may(tmp_path):
    objects = rendered(tmp_path)
    assert "ClusterRole" not in objects
    (role,) = objects["Role"]
    created = {
        (resource, group)
        for rule in role["rules"]
        if "create" in rule["verbs"]
        for resource in rule["resources"]
        for group in rule["apiGroups"]
    }
    kinds = (name.split(".", 1) for name in OperatorConfig().usable_kinds)
    assert created == {(f"{kind.lower()}s", group) for kind, group in kinds} | {("pods/exec", "")}


@pytest.mark.parametrize("allowed", ["research", ["*", "research", "ml-tasks"]])
def test_each_allowed_namespace_gets_the_role(tmp_path, allowed):
    rule = {"apiGroups": ["example.com"], "resources": ["simulations"], "verbs": ["create"]}
    objects = rendered(
        tmp_path, config={"allow": {"namespaces": allowed}}, tasks={"extraRules": [rule]}
    )
    for kind in ("Role", "RoleBinding"):
        assert [each["metadata"]["namespace"] for each in objects[kind]] == ["ml-tasks", "research"]
    assert all(rule in role["rules"] for role in objects["Role"])


def test_a_service_overrides_the_defaults(tmp_path):
    objects = rendered(
        tmp_path,
        retention="30d",
        serviceDefaults={"replicas": 2},
        services={"executor": {"replicas": 1}, "tuner": {"replicas": 0, "env": {"N": 2000000}}},
    )
    specs = {name: each["spec"] for name, each in deployments(objects).items()}
    assert [specs[name]["replicas"] for name in ("scheduler", "executor", "tuner")] == [2, 1, 0]
    env = {name: spec["template"]["spec"]["containers"][0]["env"] for name, spec in specs.items()}
    assert [name for name in env if {"name": "N", "value": "2000000"} in env[name]] == ["tuner"]
    assert {"name": "REFLOAT_RETENTION", "value": "30d"} in env["scheduler"]


def test_each_install_gets_its_own_token(tmp_path):
    tokens = [each["data"]["token"] for _ in range(2) for each in rendered(tmp_path)["Secret"]]
    assert len(set(tokens)) == 4
    mine = {"token": {"secret": "mine"}}
    assert "Secret" not in rendered(tmp_path, nats=mine, gateway=mine)


def test_a_creds_file_comes_from_a_secret(tmp_path):
    objects = rendered(tmp_path, nats={"url": "tls://bus:4222", "creds": {"secret": "mine"}})
    assert "StatefulSet" not in objects
    names = [each["metadata"]["name"] for each in objects["Secret"] + objects["Service"]]
    assert all(name.endswith("-gateway") for name in names)
    pod = objects["Deployment"][0]["spec"]["template"]["spec"]
    env = {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}
    assert env["REFLOAT_NATS_CREDS"] == "/etc/nats/creds"
    assert "REFLOAT_NATS_TOKEN" not in env
    source = {"secret": {"name": "mine", "items": [{"key": "user.creds", "path": "creds"}]}}
    assert {"name": "nats", "projected": {"sources": [source]}} in pod["volumes"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": ""}, "Set image"),
        ({"tasks": {"namespace": "ml"}}, "could read its Secrets"),
        ({"config": {"allow": {"namespaces": ["ml"]}}}, "could read its Secrets"),
        ({"services": {"executor": {"replicas": 2}}}, "must share the store"),
        ({"serviceDefaults": {"replicas": 2}}, "must share the store"),
        ({"tasks": {"podSecurity": "none"}}, "podSecurity"),
        ({"tasks": {"podSecurity": "restricted", "createNamespace": False}}, "Label your own"),
        ({"store": {"secret": "keys"}}, "Set store.url"),
        ({"nats": {"url": "nats://token@bus"}}, "would show its credentials"),
        ({"nats": {"streamReplicas": 3}}, "is one server"),
        ({"nats": {"ca": {"secret": "mine"}}}, "is one server"),
        ({"services": {"exeutor": {"replicas": 1}}}, "exeutor"),
        ({"store": {"volume": {"size": "4GB"}}}, "size"),
    ],
)
def test_a_mistake_is_refused(tmp_path, values, message):
    with pytest.raises(AssertionError, match=message):
        rendered(tmp_path, **values)


def test_argos_templates_can_be_read_in_the_whole_cluster_only_on_request(tmp_path):
    objects = rendered(tmp_path, tasks={"clusterWorkflowTemplates": True})
    rules = [rule for kind in ("Role", "ClusterRole") for rule in objects[kind][0]["rules"]]
    verbs = {resource: rule["verbs"] for rule in rules for resource in rule["resources"]}
    assert verbs["workflowtemplates"] == verbs["clusterworkflowtemplates"] == ["get"]
    (binding,) = objects["ClusterRoleBinding"]
    assert binding["roleRef"]["name"] == objects["ClusterRole"][0]["metadata"]["name"]


def test_a_team_gets_an_ingress_and_a_namespace_for_each_project(tmp_path):
    objects = rendered(
        tmp_path,
        config={"projects": {"default": {}, "vision": {}, "audio": {"namespace": "sound"}}},
        gateway={
            "ingress": {"host": "refloat.example.com", "tlsSecret": "outer"},
            "tlsSecret": "inner",
            "oidc": {"secret": "provider"},
        },
        notifySecrets=["chat", "vision/pager"],
    )
    namespaces = {"ml-tasks", "vision", "sound"}
    assert {each["metadata"]["name"] for each in objects["Namespace"]} == namespaces
    assert {each["metadata"]["namespace"] for each in objects["RoleBinding"]} == namespaces
    (source,) = objects["NetworkPolicy"][0]["spec"]["ingress"][0]["from"]
    (closed_to,) = source["namespaceSelector"]["matchExpressions"]
    assert (closed_to["operator"], set(closed_to["values"])) == ("NotIn", namespaces)
    (ingress,) = objects["Ingress"]
    assert ingress["spec"]["tls"] == [{"hosts": ["refloat.example.com"], "secretName": "outer"}]
    assert "HTTPS" in ingress["metadata"]["annotations"].values()

    pods = {name: each["spec"]["template"]["spec"] for name, each in deployments(objects).items()}
    env = {each["name"]: each.get("value") for each in pods["gateway"]["containers"][0]["env"]}
    assert env["REFLOAT_DASHBOARD_URL"] == "https://refloat.example.com"
    assert {"REFLOAT_OIDC_SECRET", "REFLOAT_HTTP_CERT"} <= env.keys()
    assert [name for name, pod in pods.items() if "provider" in str(pod)] == ["gateway"]
    mounts = {each["mountPath"] for each in pods["triggers"]["containers"][0]["volumeMounts"]}
    assert {
        "/var/lib/refloat/secrets/chat",
        "/var/lib/refloat/projects/vision/secrets/pager",
    } <= mounts
