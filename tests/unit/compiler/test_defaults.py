"""`defaults` and `helpers` in the operator's file."""

import json

import pytest

from refloat import Refused
from refloat.config.operator_file import OperatorConfig, read_config
from refloat.config.settings import Settings
from refloat.plan.identity import IdentityHasher
from refloat.plan.model import Secret, Task
from refloat.plan.nesting import every_node
from refloat_compiler.frontends.common.context import CompileEnvironment
from refloat_executor.backends.kubernetes.pods.manifest import pod_manifest
from refloat_executor.backends.kubernetes.resources.manifest import resource_manifest
from tests.support import katib, kfp
from tests.support.argo import workflow
from tests.support.compiling import compile_text, launch_of, request_for
from tests.support.kubernetes import job
from tests.support.pipelines import write

DEFAULTS = """
defaults:
  image: base:1
  env: {PROXY: a$b, TOKEN: {secret: shared, key: token}}
  resources: {cpu: 1, memory: 1Gi}
  checkpoint: {every: 1m}
  retry: 2
  timeout: 1h
  interruptible: true
  cache: true
  pod:
    metadata: {annotations: {sidecar.istio.io/inject: false}}
    nodeSelector: {pool: batch}
    volumes: [{name: certificates, configMap: {name: ca}}]
    containers:
      - {name: main, securityContext: {runAsUser: 7, readOnlyRootFilesystem: true}}
"""
SOURCES = {
    "native": "tasks: {t: {command: [a]}}",
    "argo": workflow("templates: [{name: main, container: {command: [a]}}]"),
    "katib": json.dumps(
        katib.experiment(katib.job("a", "${trialParameters.x}"), katib.choices("x", 1))
    ),
}


@pytest.fixture
def compiled(tmp_path):
    def compile_with(source, config=DEFAULTS, backend="kubernetes"):
        environment = CompileEnvironment(read_config(write(tmp_path, config)), argo="compiled")
        result = compile_text(source, backend=backend, environment=environment)
        assert not result.problems
        return result

    return compile_with


def pod_of(compiled):
    return pod_manifest(request_for(compiled), launch_of(compiled), Settings())


@pytest.mark.parametrize("name", [*SOURCES, "kfp"])
def test_defaults_reach_every_format(compiled, name):
    source = SOURCES.get(name) or kfp.compiled("pods:installs_packages")
    for backend in ("process", "kubernetes"):
        plan = compiled(source, backend=backend).plan
        [top] = plan.graphs["main"].nodes.values()
        assert (top.retry.limit, top.timeout) == (2, 3600)
        [leaf] = [each for each in every_node(plan) if hasattr(each.body, "pod_defaults")]
        assert leaf.interruptible
        if backend == "process":
            assert leaf.body.env["PROXY"] == "a$b"
            assert leaf.body.secrets["TOKEN"] == Secret(name="shared", key="token")
            assert (leaf.body.checkpoint_every, leaf.body.pod_defaults) == (60, None)
        else:
            assert leaf.body.pod_defaults["spec"]["nodeSelector"] == {"pool": "batch"}
            assert not isinstance(leaf.body, Task) or leaf.body.image


def test_a_task_that_states_nothing_gets_every_default(compiled):
    result = compiled(SOURCES["native"])
    pod = pod_of(result)
    main = pod["spec"]["containers"][0]
    assert result.plan.graphs["main"].nodes["t"].cache
    assert pod["metadata"]["annotations"]["sidecar.istio.io/inject"] == "false"
    assert (main["image"], main["securityContext"]["runAsUser"]) == ("base:1", 7)
    assert main["resources"] == {
        "requests": {"cpu": "1", "memory": "1Gi"},
        "limits": {"memory": "1Gi"},
    }
    assert main["env"][:2] == [
        {"name": "PROXY", "value": "a$$b"},
        {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "shared", "key": "token"}}},
    ]


def test_a_pipelines_own_settings_win(compiled):
    result = compiled("""
        defaults: {cache: false, interruptible: false, checkpoint: false, retry: 0, timeout: 1m}
        tasks:
          t:
            image: own:1
            command: [a]
            env: {TOKEN: plain}
            pod:
              nodeSelector: null
              securityContext: {runAsUser: 8}
              volumes: [{name: certificates, emptyDir: {}}]
              containers: [{name: main, resources: {requests: {memory: 2Gi}, limits: {cpu: 500m}}}]
        """)
    node, spec = result.plan.graphs["main"].nodes["t"], pod_of(result)["spec"]
    [main] = spec["containers"]
    assert (node.cache, node.interruptible, node.body.checkpoint_every) == (None, False, None)
    assert (node.retry.limit, node.timeout, main["image"]) == (0, 60, "own:1")
    assert {"name": "TOKEN", "value": "plain"} in main["env"]
    assert {"name": "certificates", "emptyDir": {}} in spec["volumes"]
    assert "nodeSelector" not in spec
    assert main["securityContext"] == {"readOnlyRootFilesystem": True}
    assert main["resources"] == {"requests": {"memory": "2Gi"}, "limits": {"cpu": "500m"}}


def test_each_container_of_a_template_gets_the_defaults(compiled):
    resource = job("a", sidecars=[{"name": "side", "image": "s"}])
    result = compiled(json.dumps({"tasks": {"t": {"resource": resource}}}))
    template = resource_manifest(request_for(result), OperatorConfig())[0]["spec"]["template"]
    assert template["metadata"]["annotations"]["sidecar.istio.io/inject"] == "false"
    users = {c["name"]: c["securityContext"]["runAsUser"] for c in template["spec"]["containers"]}
    assert users == {"work": 7, "side": 7}


@pytest.mark.parametrize("task", [{"image": "i", "command": ["a"]}, {"resource": job("a")}])
@pytest.mark.parametrize(
    ("defaults", "counts"),
    [
        ("{retry: 3, timeout: 1h, resources: {memory: 1Gi}, interruptible: true}", False),
        ("{pod: {nodeSelector: {a: b}, metadata: {labels: {a: b}}}}", False),
        ("{env: {SEED: 1}}", True),
        ("{pod: {serviceAccountName: trainer}}", True),
    ],
)
def test_only_a_default_that_can_change_a_result_changes_an_identity(
    compiled, task, defaults, counts
):
    def identity(config):
        request = request_for(compiled(json.dumps({"tasks": {"t": task}}), config))
        return IdentityHasher(request.body).identify(request.inputs)

    assert (identity(f"defaults: {defaults}") != identity("")) == counts


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("defaults: {imag: a}", "defaults.imag: unknown field 'imag'. Did you mean 'image'?"),
        ("defaults: {image: Python}", "Did you mean 'python'?"),
        ("defaults: {files: [a]}", "List them there"),
        ("defaults: {env: {A: '${{ run.id }}'}}", "Write a plain value"),
        ("defaults: {retry: {limit: -1}}", "defaults.retry.limit: '-1' is out of range"),
        ("defaults: {resources: {memory: 4GB}}", "Did you mean 4G"),
        ("defaults: {pod: {securityContext: {runAsUser: app}}}", "runAsUser: 'app' is not"),
        (
            "defaults: {env: {A: a}, pod: {containers: [{name: main, env: [{name: A}]}]}}",
            "the variable A is also set in `env`",
        ),
        ("defaults: {pod: []}", "defaults.pod: expected a mapping"),
        ("defaults: {pod: {securityContex: {}}}", "Did you mean 'securityContext'?"),
        ("defaults: {pod: {spec: {volumes: [a]}}}", "spec.volumes[0]: expected a mapping"),
        ("defaults: {pod: {containers: [{name: proxy}]}}", "goes under initContainers"),
        ("defaults: {pod: {containers: [{name: main, image: a}]}}", "Put `image` beside `pod`"),
        ("helpers: {resources: {requests: {cpu: 2}, limits: {cpu: 1}}}", "above its limit"),
        ("helpers: {resources: {limits: {memory: 64}}}", "limits.memory: '64' is only 64 bytes"),
        ("helpers: {resources: {gpu: 1}}", "a helper has no use for a device"),
        ("helpers: {image: a}", "Set REFLOAT_HELPER_IMAGE"),
        ("defaults: {pod: {volumes: [{emptyDir: {sizeLimit: 4GB}}]}}", "Did you mean 4G"),
        ("\tdefaults: {}", ":2: not valid YAML"),
        ("helpers: {cpu: 1}", "helpers.cpu: unknown field"),
    ],
)
def test_a_mistake_names_the_file_the_line_and_the_fix(tmp_path, setting, expected):
    path = write(tmp_path, f"# Comment\n{setting}")
    with pytest.raises(Refused) as caught:
        read_config(path)
    [line] = caught.value.message.splitlines()
    assert line.startswith(f"{path}:2: ") and expected in line
