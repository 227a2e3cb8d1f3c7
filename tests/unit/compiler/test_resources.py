"""Resources and the operator's file, checked with no cluster."""

import json

import pytest

from refloat import Refused
from refloat.config.operator_file import OperatorConfig, OperatorFile, read_config
from refloat.config.settings import Settings
from refloat_compiler.frontends.common.context import CompileEnvironment
from refloat_executor.backends.kubernetes.pods.manifest import pod_manifest
from refloat_executor.backends.kubernetes.resources.manifest import resource_manifest
from refloat_executor.backends.kubernetes.resources.status import is_one_pod
from tests.support.compiling import compile_text, launch_of, request_for
from tests.support.pipelines import write

POD = "{apiVersion: v1, kind: Pod, spec: {containers: [{name: c, image: i, command: [a]%s}]}}"


def problems_of(task, backend="kubernetes", **config):
    return compile_text(
        f"tasks:\n  t: {task}",
        backend=backend,
        environment=CompileEnvironment(OperatorConfig(**config)),
    ).problems


def test_4gb_deep_in_a_ray_job_is_found_and_sparks_4g_is_left_alone():
    [problem] = compile_text(
        """
        params: {size: 4GB}
        tasks:
          spark:
            resource: {apiVersion: sparkoperator.k8s.io/v1beta2, kind: SparkApplication, spec: {driver: {memory: 4g}}}
          argo:
            resource:
              apiVersion: argoproj.io/v1alpha1
              kind: Workflow
              spec: {templates: [{container: {image: "{{inputs.parameters.image}}"}}]}
          ray:
            resource:
              apiVersion: ray.io/v1
              kind: RayJob
              spec:
                rayClusterSpec:
                  workerGroupSpecs:
                    - template:
                        spec:
                          containers:
                            - resources:
                                limits:
                                  memory: ${{ params.size }}
        """,
        backend=None,
    ).problems
    inner = "spec.rayClusterSpec.workerGroupSpecs[0].template.spec.containers[0].resources.limits.memory"
    assert (problem.path, problem.line) == (f"tasks.ray.resource.{inner}", 22)
    assert "4Gi" in problem.fix


@pytest.mark.parametrize(
    ("task", "path", "expected_text"),
    [
        ("{resource: {kind: Job}}", "resource", "needs `apiVersion`"),
        ("{resource: {apiVersion: batch/v1, kind: Jbo}}", "resource.kind", "Did you mean 'Job'?"),
        ("{resource: {apiVersion: v1, kind: Job}}", "resource.kind", "apiVersion batch/"),
        ("{resource: {apiVersion: v1, kind: Secret}}", "resource.kind", "allow.kinds"),
        ("{resource: %s, image: i}" % (POD % ""), "image", "manifest's own"),
        ("{resource: %s, success: stats.done}" % (POD % ""), "success", "Did you mean 'status'?"),
        ("{resource: %s, failure: 'status.a =='}" % (POD % ""), "failure", "not a CEL"),
        ("{resource: %s, outputs: {n: int}}" % (POD % ""), "outputs.n", "status.<field>"),
        (
            "{resource: %s}" % (POD % ", resources: {requests: {cpu: 2}, limits: {cpu: 1}}"),
            "resource.spec.containers[0].resources.requests.cpu",
            "above its limit",
        ),
        (
            "{resource: {apiVersion: v1, kind: PersistentVolumeClaim, spec: {resources: {requests: {storage: 5GB}}}}}",
            "resource.spec.resources.requests.storage",
            "5Gi",
        ),
        ("{image: i, command: [a], success: 'true'}", "success", "goes with `resource`"),
        ("{image: i, command: [a], pod: {restartPolicy: Always}}", "pod.restartPolicy", "`retry`"),
        (
            "{image: i, command: [a], pod: {containers: [{name: s, image: No}]}}",
            "pod.containers[0].image",
            "'no'",
        ),
        ("{image: i, command: [a], pod: {containers: {name: main}}}", "pod.containers", "dash"),
        ("{image: i, command: [a], pod: {containers: null}}", "pod.containers", "remove"),
        ("{image: i, command: [a], pod: {spec: [a]}}", "pod.spec", "a mapping"),
        (
            "{resource: {apiVersion: v1, kind: Pod, metadata: foo}}",
            "resource.metadata",
            "a mapping",
        ),
        (
            "{resource: %s}" % (POD % ", resources: {limits: 1}"),
            "resource.spec.containers[0].resources.limits",
            "a mapping",
        ),
        ("{image: i, command: [a], checkpoint: {every: 0}}", "checkpoint.every", "zero"),
        (
            "{image: i, command: [a], retry: {limit: 1, memory: {max: 1Gi}}}",
            "retry.memory",
            "resources.memory",
        ),
        (
            "{image: i, command: [a], resources: {memory: 1Gi}, retry: {memory: {max: 2Gi}}}",
            "retry.memory",
            "retry.limit",
        ),
        (
            "{image: i, command: [a], resources: {memory: 1Gi}, retry: {limit: 1, memory: {max: 4GB}}}",
            "retry.memory.max",
            "4Gi",
        ),
        (
            "{image: i, command: [a], retry: {rules: [{verdict: fatal}]}}",
            "retry.rules[0]",
            "no condition",
        ),
        (
            "{image: i, command: [a], retry: {rules: [{log: '(', verdict: user}]}}",
            "retry.rules[0].log",
            "regular expression",
        ),
        (
            "{image: i, command: [a], retry: {rules: [{exit_codes: 3, verdict: fatl}]}}",
            "retry.rules[0].verdict",
            "'fatal'",
        ),
    ],
)
def test_a_bad_task(task, path, expected_text):
    problem = problems_of(task)[0]
    assert problem.path == f"tasks.t.{path}"
    assert expected_text in f"{problem.message} {problem.fix}"


def test_the_operator_decides():
    widget = "{resource: {apiVersion: example.com/v1, kind: Widget}%s}"
    assert "`success`" in problems_of(widget % "", allowed_kinds=["Widget.example.com"])[0].fix
    assert not problems_of(widget % ", success: true", allowed_kinds=["Widget"])
    assert problems_of("{resource: %s}" % (POD % ""), allowed_kinds=["Job.batch"])
    named = "{image: i, command: [a], pod: {serviceAccountName: admin}, resources: {gpu: 8}}"
    assert not problems_of(named)
    assert "'admin'" in problems_of(named, allowed_service_accounts=["trainer"])[0].message
    assert "largest has 4" in problems_of(named, largest_node={"nvidia.com/gpu": "4"})[0].message


@pytest.mark.parametrize(
    ("task", "path"),
    [
        ("{resource: {apiVersion: ray.io/v1, kind: RayJob}}", "resource.kind"),
        (
            "{resource: %s}" % (POD % ", volumeMounts: [{name: v}]"),
            "resource.spec.containers[0].volumeMounts",
        ),
        ("{resource: %s}" % (POD % "}, {name: d"), "resource.spec.containers"),
        (
            "{command: [a], pod: {containers: [{name: main, envFrom: [a]}]}}",
            "pod.containers[0].envFrom",
        ),
    ],
)
def test_what_a_process_cannot_be(task, path):
    [problem] = problems_of(task, "process")
    assert (problem.path, problem.fix) == (f"tasks.t.{path}", "Run it with --backend kubernetes.")


def test_values_keep_their_types_and_text_stays_text():
    compiled = compile_text(
        """
        params: {n: 2, cpu: 0.5, words: [$(A), 3]}
        tasks:
          t:
            resource:
              apiVersion: batch/v1
              kind: Job
              metadata: {generateName: 9-lives-, labels: {version: 1.10}}
              spec:
                completions: ${{ params.n }}
                suspend: false
                template:
                  spec:
                    containers:
                      - command: [sleep, 1, $(A), "${{ params.words }}"]
                        env: [{name: A, value: true}]
                        resources: {limits: {cpu: "${{ params.cpu }}"}}
        """,
        backend="kubernetes",
    )
    made, _ = resource_manifest(request_for(compiled), OperatorConfig())
    assert made["metadata"].pop("name").startswith("r9-lives-")
    assert made["metadata"] == {"labels": {"version": "1.10"}}
    container = {
        "command": ["sleep", "1", "$(A)", "$$(A)", "3"],
        "env": [{"name": "A", "value": "true"}],
        "resources": {"limits": {"cpu": "0.5"}},
    }
    template = {"spec": {"containers": [container], "restartPolicy": "Never"}}
    assert made["spec"]["template"].pop("metadata").keys() == {"annotations"}
    assert made["spec"] == {
        "completions": 2,
        "suspend": False,
        "template": template,
        "backoffLimit": 0,
    }


def test_pod_is_a_strategic_merge():
    compiled = compile_text(
        """
        tasks:
          t:
            image: i
            command: [a]
            env: {A: 1}
            outputs: {n: int}
            pod:
              metadata: {labels: {team: ml}}
              spec:
                enableServiceLinks: null
                containers: [{name: main, env: [{name: A, value: 2}], securityContext: {runAsNonRoot: true}}, {name: side, image: s}]
        """,
        backend="kubernetes",
    )
    pod = pod_manifest(request_for(compiled), launch_of(compiled), Settings())
    main, side, drain = pod["spec"]["containers"]
    assert (pod["metadata"]["labels"]["team"], "enableServiceLinks" in pod["spec"]) == ("ml", False)
    assert [each["value"] for each in main["env"] if each["name"] == "A"] == ["2"]
    assert (main["command"], side["image"]) == (["a"], "s")
    assert (main["securityContext"], drain["name"]) == ({"runAsNonRoot": True}, "refloat-drain")


def test_a_bad_operators_file_names_each_line(tmp_path):
    path = write(
        tmp_path,
        "alow: {}\ngrace: {quota-full: soon}\nkinds: [{kind: A}]\nlargest_node: {memory: 4GB}",
    )
    with pytest.raises(Refused) as refusal:
        read_config(path)
    assert [line.split(":")[1] for line in refusal.value.message.splitlines()] == [
        "1",
        "2",
        "3",
        "4",
    ]


def test_a_change_to_the_operators_file_is_taken_unless_it_breaks_it(tmp_path):
    file = OperatorFile(Settings(config=write(tmp_path, "finalizer_grace: 1")))
    write(tmp_path, "finalizer_grace: 1m")
    assert file.current.finalizer_grace == 60
    write(tmp_path, "finalizer_grace: [")
    assert file.current.finalizer_grace == 60


def test_a_job_of_another_group_gets_none_of_a_batch_jobs_defaults():
    manifest = "{apiVersion: example.com/v1, kind: Job, spec: {replicas: 4}}"
    compiled = compile_text(
        f"tasks: {{t: {{resource: {manifest}, success: 'true'}}}}",
        backend="kubernetes",
        environment=CompileEnvironment(OperatorConfig(allowed_kinds=["*"])),
    )
    made, kind = resource_manifest(request_for(compiled), OperatorConfig())
    assert made["spec"] == {"replicas": 4}
    assert not is_one_pod(made, kind)


@pytest.mark.parametrize(
    ("spec", "path"),
    [
        ({"podSpecPatch": '{"containers": [{"resources": {"limits": {"memory": "4GB"}}}]}'}, "podSpecPatch"),
        ({"templates": [{"podSpecPatch": "containers:\n- name: {{inputs.parameters.n}}\n  resources: {requests: {memory: 4GB}}"}]}, "templates[0].podSpecPatch"),
        ({"templates": [{"resource": {"manifest": "spec: {containers: [{resources: {limits: {memory: 4GB}}}]}"}}]}, "templates[0].resource.manifest"),
        ({"volumeClaimTemplates": [{"spec": {"resources": {"requests": {"storage": "4GB"}}}}]}, "volumeClaimTemplates[0].spec.resources.requests.storage"),
        ({"podSpecPatch": 'containers: [{resources: {limits: {memory: "{{workflow.parameters.m}}Gi"}}}]'}, None),
        ({"podSpecPatch": "{{workflow.parameters.patch}}"}, None),
        ({"podSpecPatch": "{{=a}}: [unclosed"}, None),
    ],
)  # fmt: skip
def test_4gb_is_found_wherever_a_workflow_holds_it(spec, path):
    workflow = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "spec": spec}
    problems = problems_of(json.dumps({"resource": workflow}))
    assert [problem.path for problem in problems] == [f"tasks.t.resource.spec.{path}"] * bool(path)
    assert all("4G " in problem.fix and "4Gi" in problem.fix for problem in problems)


@pytest.mark.parametrize("policy", ["Always", "OnFailure"])
def test_a_spark_application_that_would_never_end_is_refused(policy):
    spark = {"apiVersion": "sparkoperator.k8s.io/v1beta2", "kind": "SparkApplication"}
    spark["spec"] = {"restartPolicy": {"type": policy}}
    paths = [problem.path for problem in problems_of(json.dumps({"resource": spark}))]
    assert paths == ["tasks.t.resource.spec.restartPolicy.type"] * (policy == "Always")


@pytest.mark.parametrize(
    ("pod", "path"),
    [
        ({"volumes": [{"name": "v", "emptyDir": {"sizeLimit": "4GB"}}]}, "emptyDir.sizeLimit"),
        ({"resources": {"limits": {"memory": "4GB"}}}, "resources.limits.memory"),
        ({"volumes": [{"name": "v", "ephemeral": {"volumeClaimTemplate": {"spec": {"resources": {"requests": {"storage": "4GB"}}}}}}]}, "requests.storage"),
    ],
)  # fmt: skip
def test_4gb_is_found_outside_a_pods_containers(pod, path):
    [problem] = problems_of(json.dumps({"image": "i", "command": ["true"], "pod": pod}))
    assert problem.path.endswith(path) and "4Gi" in problem.fix
