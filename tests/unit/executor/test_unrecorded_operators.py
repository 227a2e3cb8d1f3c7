"""Cases of which there is no recording. Their states are written from each operator's source."""

import copy
from datetime import UTC, datetime, timedelta

import pytest

from refloat.config.operator_file import OperatorConfig
from refloat.plan.model import Growth
from refloat.plan.resource_kinds import WORKLOADS
from refloat_executor.backends.kubernetes.resources import sizes
from tests.support.kubernetes import owned_by
from tests.support.recordings import ORDERS, replay
from tests.support.statuses import condition
from tests.unit.retry.test_judge import verdict

LIMITS = {"limits": {"memory": "1Gi"}}
NODE_ID = "workflows.argoproj.io/node-id"
REPLICA = "training.kubeflow.org/replica-type"


def time(seconds):
    return (datetime(2030, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)).strftime("%FT%TZ")


def template(name, **more):
    return {"spec": {"containers": [{"name": name, "image": "i", "resources": LIMITS}]}, **more}


class Story:
    """The changes of one resource and its pods. Each method adds one, at the time in seconds `at`."""

    def __init__(self, kind, spec=None, status=None, version="v1"):
        row = next(row for row in WORKLOADS if row.name == kind)
        group, self.labels = row.group, dict.fromkeys(row.pods[0], "r")
        metadata = {"name": "r", "uid": "r", "labels": {"refloat/run-uid": "u"}}
        self.resource = {"apiVersion": f"{group}/{version}", "kind": kind, "spec": spec or {}}
        self.resource |= {"metadata": metadata | {"creationTimestamp": time(0)}}
        self.changes, self.pods = [], {}
        self.status(0, **status or {})

    def add(self, at, found, gone=False):
        metadata = found["metadata"] | {"resourceVersion": str(len(self.changes) + 1)}
        kind = "DELETED" if gone else "MODIFIED"
        self.changes.append({"at": at, "type": kind, "object": found | {"metadata": metadata}})
        return self

    def status(self, at, **status):
        return self.add(at, self.resource | {"status": status})

    def ends(self, at, kind, value="True", reason="", message=""):
        return self.status(at, conditions=[condition(kind, value, reason, message)])

    def starts(self, at, uid, container="c", labels=None, restart="Never", **metadata):
        metadata = {
            "name": uid,
            "uid": uid,
            "labels": self.labels | (labels or {}),
            "creationTimestamp": time(at),
        } | metadata
        spec = {
            "restartPolicy": restart,
            "nodeName": "n",
            "containers": [{"name": container, "resources": LIMITS}],
        }
        self.pods[uid] = owned_by(
            self.resource, {"kind": "Pod", "metadata": metadata, "spec": spec}
        )
        return self.state(at, uid, {"running": {"startedAt": time(at)}})

    def state(self, at, uid, state, phase="Running", conditions=(), gone=False, **more):
        own = {"name": self.pods[uid]["spec"]["containers"][0]["name"], "state": state, **more}
        status = {"phase": phase, "containerStatuses": [own], "conditions": list(conditions)}
        return self.add(at, self.pods[uid] | {"status": status}, gone)

    def exits(self, at, uid, code, reason="Error", **more):
        return self.state(
            at, uid, exit_at(at, code, reason), "Failed" if code else "Succeeded", **more
        )

    def crashes(self, at, uid, count, code=1, reason="Error"):
        running = {"running": {"startedAt": time(at)}}
        self.state(at, uid, exit_at(at, code, reason), restartCount=count - 1)
        return self.state(
            at + 1, uid, running, restartCount=count, lastState=exit_at(at, code, reason)
        )

    def loses(self, at, uid, code=143, evicted=True):
        pod = self.pods[uid]
        self.pods[uid] = pod | {"metadata": pod["metadata"] | {"deletionTimestamp": time(at)}}
        why = [
            condition("DisruptionTarget", "True", "EvictionByEvictionAPI")
            | {"lastTransitionTime": time(at)}
        ]
        return self.exits(at, uid, code, conditions=why if evicted else (), gone=True)

    def is_cut_off(self, at, uid):
        unready = [condition("Ready", "False"), condition("ContainersReady", "True")]
        return self.state(at, uid, {"running": {"startedAt": time(0)}}, conditions=unready)

    def lingers(self, at, uid, code=0, group="containers"):
        """The pod's work ends, and an injected sidecar runs on."""
        spec = self.pods[uid]["spec"]
        own = {"name": spec["containers"][0]["name"], "state": exit_at(at, code, "Error")}
        status = {"phase": "Running", "containerStatuses": [own]}
        running = {"name": "proxy", "state": {"running": {"startedAt": time(0)}}}
        status.setdefault(f"{group[:-1]}Statuses", []).append(running)
        spec = spec | {group: [*spec.get(group, ()), {"name": "proxy", "restartPolicy": "Always"}]}
        return self.add(at, self.pods[uid] | {"spec": spec, "status": status})

    def waits(self, at, uid, reason):
        return self.state(at, uid, {"waiting": {"reason": reason}}, "Pending")

    def event(self, at, reason, message):
        subject = {"kind": self.resource["kind"], "name": "r", "uid": "r"}
        event = {"kind": "Event", "involvedObject": subject, "reason": reason, "message": message}
        return self.add(at, event | {"metadata": {"uid": f"e{at}"}, "lastTimestamp": time(at)})


def exit_at(at, code, reason):
    return {
        "terminated": {
            "exitCode": code,
            "reason": reason,
            "startedAt": time(0),
            "finishedAt": time(at),
        }
    }


def spark():
    story = Story("SparkApplication").starts(1, "driver", labels={"spark-role": "driver"})
    for name in ("exec-1", "exec-2"):
        story.starts(2, name, labels={"spark-role": "executor"})
    return story


def spark_ends(story, at, code):
    state = "FAILED" if code else "COMPLETED"
    return story.exits(at, "driver", code).status(at + 1, applicationState={"state": state})


def pytorch(restart="OnFailure", kind="PyTorchJob", **policy):
    replicas = {"Master": {"template": template("c")}}
    story = Story(kind, {"runPolicy": policy, "pytorchReplicaSpecs": replicas})
    story.starts(1, "master", labels={"training.kubeflow.org/job-role": "master"}, restart=restart)
    return story.starts(1, "worker", labels={REPLICA: "worker"}, restart=restart)


def only_workers(kind, **spec):
    story = Story(kind, spec)
    story.starts(1, "w0", labels={REPLICA: "worker", "training.kubeflow.org/job-role": "master"})
    return story.starts(1, "w1", labels={REPLICA: "worker"})


def replaces_killed_workers(times, **policy):
    story, uid = pytorch("Never", "TFJob", **policy), "worker"
    for count in range(1, times + 1):
        story.exits(count * 20, uid, 137, "OOMKilled", gone=True)
        story.starts(count * 20 + 1, uid := f"worker {count}", name="worker")
    return story


def mpi():
    story = Story("MPIJob", version="v2beta1").starts(1, "worker")
    role = {"training.kubeflow.org/job-role": "launcher"}
    return story.starts(1, "launcher", labels=role, restart="OnFailure")


def retried_ray(end_first_head):
    def begins(at, cluster):
        status = {"rayClusterName": cluster, "startTime": time(at)}
        story.status(at, jobDeploymentStatus="Initializing", **status)
        story.starts(at + 1, cluster, labels={"ray.io/cluster": cluster})
        return story.status(at + 30, jobDeploymentStatus="Running", **status)

    story = Story("RayJob", {"backoffLimit": 2})
    end_first_head(begins(1, "first"))
    return begins(60, "second")


def dask():
    story = Story("DaskJob", {"job": template("c")})
    story.starts(1, "runner", labels={"dask.org/component": "job-runner"})
    return story.starts(1, "scheduler").status(2, jobRunnerPodName="runner")


def evicted_task(task=(), **others):
    """A Workflow whose DAG has failed because the pod `a` was evicted."""
    story = Story("Workflow").starts(1, "a", "main", annotations={NODE_ID: "a"}).loses(3, "a")
    nodes = {
        "r": {"id": "r", "name": "r", "type": "DAG", "phase": "Failed"},
        "a": {"name": "r.a", "type": "Pod", "boundaryID": "r", "phase": "Failed", **dict(task)},
    }
    return story.status(5, phase="Failed", nodes=nodes | others)


def after_a_nested_dag():
    """The DAG `n` fails for its pod `a`. The task `b` depends on that failure, and fails too."""
    story = Story("Workflow").starts(1, "a", "main", annotations={NODE_ID: "a"})
    story.exits(2, "a", 137, "OOMKilled").starts(3, "b", "main", annotations={NODE_ID: "b"})
    nodes = {
        "r": {"id": "r", "type": "DAG"},
        "n": {"id": "n", "type": "DAG", "boundaryID": "r", "children": ["a"]},
        "a": {"type": "Pod", "boundaryID": "n", "children": ["b"]},
        "b": {"type": "Pod", "boundaryID": "r"},
    }
    nodes = {name: node | {"name": name, "phase": "Failed"} for name, node in nodes.items()}
    return story.exits(4, "b", 3).status(5, phase="Failed", nodes=nodes)


def replaces_worker(story, at):
    story.loses(at, "worker").crashes(at + 1, "master", 1)
    return story.starts(at + 3, "worker again", name="worker", restart="OnFailure")


def ray_with_a_worker_that_crashes(times):
    story = Story("RayJob", status={"jobDeploymentStatus": "Initializing", "rayClusterName": "r"})
    story.starts(1, "worker", labels={"ray.io/node-type": "worker"}, restart="Always")
    for count in range(1, times + 1):
        story.crashes(count * 20, "worker", count, 137, "OOMKilled")
    down = {"restartCount": times, "lastState": exit_at(200, 137, "OOMKilled")}
    return story.state(200, "worker", {"waiting": {"reason": "CrashLoopBackOff"}}, **down)


def jobset(**counts):
    jobs = [
        {"name": name, "template": {"spec": {"template": template("c"), **counts}}}
        for name in ("a", "b")
    ]
    story = Story("JobSet", {"replicatedJobs": jobs})
    for name in ("a", "b"):
        labels = {
            "jobset.sigs.k8s.io/replicatedjob-name": name,
            "batch.kubernetes.io/job-name": f"r-{name}-0",
        }
        story.starts(1, name, labels=labels, generateName=f"r-{name}-0-0-")
    return story


def tekton():
    steps = [{"name": "s", "image": "i", "computeResources": LIMITS}]
    tasks = [{"name": name, "taskSpec": {"steps": steps}} for name in ("a", "b")]
    story = Story("PipelineRun", {"pipelineSpec": {"tasks": tasks}})
    tolerated = {"pipeline.tekton.dev/pipeline-task-on-error": "continue"}
    story.starts(1, "a", "step-s", {"tekton.dev/pipelineTask": "a"}, annotations=tolerated)
    return story.exits(2, "a", 9).starts(3, "b", "step-s", {"tekton.dev/pipelineTask": "b"})


def dag(*failed, message=""):
    """A Workflow whose DAG tolerates the failure of `a`, as `b` has run after it."""
    story = Story("Workflow")
    nodes = {"r": {"id": "r", "name": "r", "type": "DAG", "phase": "Failed"}}
    for at, name in enumerate("ab", 1):
        nodes[name] = {
            "name": f"r.{name}",
            "type": "Pod",
            "boundaryID": "r",
            "phase": "Failed",
            "message": message,
        }
        if name in failed:
            story.starts(at, name, "main", annotations={NODE_ID: name})
            story.exits(at, name, *((137, "OOMKilled") if name == "a" else (3,)))
    nodes["a"] |= {"children": ["b"], "message": "OOMKilled"}
    return story.status(5, phase="Failed", nodes=nodes)


def trainjob(spec):
    story = Story("TrainJob", spec).starts(1, "node-0", "node")
    return story.exits(2, "node-0", 137, "OOMKilled").ends(3, "Failed")


QUOTA = 'Error creating: pods "worker-1" is forbidden: exceeded quota: q, requested: cpu=1, used: cpu=2, limited: cpu=2'
CASES = {
    "an evicted Spark executor does not excuse the driver": (
        spark_ends(spark().loses(5, "exec-1"), 9, 1), "failed", "exit-code", "pod driver"),
    "a Spark executor on a lost node holds nothing up": (
        spark_ends(spark().is_cut_off(5, "exec-1"), 900, 0), "succeeded", None, ""),
    "a Spark executor that cannot start holds nothing up while another works": (
        spark().waits(5, "exec-1", "ErrImageNeverPull"), "running", None, ""),
    "Spark executors of which none can start do": (
        spark().waits(5, "exec-1", "ErrImageNeverPull").loses(6, "exec-2"), "failed", "image-never-pulled", "exec-1"),
    "a Spark executor that ran out of memory just before explains the driver's exit": (
        spark_ends(spark().exits(5, "exec-1", 137, "OOMKilled"), 9, 1), "failed", "out-of-memory", "exec-1"),
    "one that did so long before does not": (
        spark_ends(spark().exits(5, "exec-1", 137, "OOMKilled"), 900, 1), "failed", "exit-code", "driver"),
    "a master may crash once for each worker that is lost": (
        replaces_worker(pytorch(), 100).exits(900, "master", 0).ends(901, "Succeeded"), "succeeded", None, ""),
    "but not more often": (
        replaces_worker(pytorch(), 100).crashes(900, "master", 2, 3), "failed", "exit-code", "code 3"),
    "a slow crash for lack of memory ends the attempt": (
        pytorch().crashes(9000, "worker", 1, 137, "OOMKilled"), "failed", "out-of-memory", "worker"),
    "a job with a backoffLimit is left to its operator": (
        pytorch(backoffLimit=3).crashes(10, "worker", 1).crashes(90, "worker", 2), "running", None, ""),
    "whose clearing up at that limit is not blamed": (
        pytorch(backoffLimit=1).crashes(10, "worker", 1, 3).loses(12, "worker", evicted=False).loses(12, "master", evicted=False).ends(13, "Failed"), "failed", "exit-code", "code 3"),
    "the master's error is seen before the worker's lack of memory": (
        pytorch("Never").exits(9, "master", 1).exits(10, "worker", 137, "OOMKilled").ends(10, "Failed"), "failed", "out-of-memory", "worker"),
    "a deleted worker takes the master with it": (
        pytorch("Never").loses(9, "worker", evicted=False).exits(10, "master", 1).ends(10, "Failed"), "failed", "deleted", "worker"),
    "the operator's clearing up is not blamed": (
        pytorch("Never").exits(9, "master", 1).ends(9, "Failed").loses(9, "worker", evicted=False), "failed", "exit-code", "master"),
    "nor does it spoil a success": (
        pytorch().exits(9, "master", 0).loses(9, "worker", 0, evicted=False).ends(9, "Succeeded"), "succeeded", None, ""),
    "an evicted master that exits with 0 does": (
        pytorch().loses(9, "master", 0).ends(9, "Succeeded"), "failed", "disrupted", "master"),
    "a TFJob whose operator replaces a killed pod for ever": (
        pytorch("Never", "TFJob").exits(9, "worker", 137, "OOMKilled", gone=True).starts(10, "again", name="worker"), "failed", "out-of-memory", "worker"),
    "even if it has a backoffLimit, which those pods do not count towards": (
        replaces_killed_workers(4, backoffLimit=3), "failed", "out-of-memory", "worker"),
    "but not before that limit": (replaces_killed_workers(3, backoffLimit=3), "running", None, ""),
    "a failure that a sidecar hides from the operator": (
        pytorch("Never", backoffLimit=3).lingers(9, "master", 3), "failed", "exit-code", "code 3"),
    "a worker whose host falls silent takes the master with it": (
        pytorch("Never").is_cut_off(100, "worker").exits(290, "master", 1).ends(291, "Failed"), "failed", "node-lost", "worker"),
    "or has it crash again and again": (
        pytorch().is_cut_off(100, "worker").crashes(110, "master", 1).crashes(290, "master", 2), "failed", "node-lost", "worker"),
    "an elastic job that succeeds because an evicted worker exits with 0": (
        only_workers("PyTorchJob", elasticPolicy={}).loses(5, "w1", 0).ends(6, "Succeeded"), "failed", "disrupted", "w1"),
    "one that succeeds because a worker is done": (
        only_workers("PyTorchJob", elasticPolicy={}).exits(5, "w1", 0).ends(6, "Succeeded").loses(6, "w0", 0, evicted=False), "succeeded", None, ""),
    "a TFJob that needs all its workers, of which one was evicted": (
        only_workers("TFJob", successPolicy="AllWorkers").loses(5, "w1", 0).exits(6, "w0", 0).ends(6, "Succeeded"), "failed", "disrupted", "w1"),
    "its first worker alone does not end it": (
        only_workers("TFJob", successPolicy="AllWorkers").lingers(5, "w0"), "running", None, ""),
    "a TFJob fails for its evaluator": (
        pytorch("Never", "TFJob").starts(1, "judge", labels={REPLICA: "evaluator"}).loses(9, "judge").ends(9, "Failed"), "failed", "disrupted", "judge"),
    "but not for a dynamic worker": (
        only_workers("TFJob", enableDynamicWorker=True).exits(9, "w1", 1).status(900), "running", None, ""),
    "an MPI launcher that starts before its workers": (
        mpi().crashes(20, "launcher", 1, 255).exits(900, "launcher", 0).ends(901, "Succeeded"), "succeeded", None, ""),
    "a Dask runner that has ended but for its sidecar": (dask().lingers(5, "runner"), "succeeded", None, ""),
    "a Dask scheduler that is lost takes the runner's work with it": (
        dask().loses(5, "scheduler").starts(6, "again"), "failed", "disrupted", "scheduler"),
    "a Job whose native sidecar is still stopping": (
        Story("Job", {"completions": 2, "template": template("c")}).starts(1, "p").lingers(5, "p", group="initContainers"), "running", None, ""),
    "a RayJob that KubeRay retries is not judged by its first cluster": (
        retried_ray(lambda story: story.exits(50, "first", 1, gone=True)), "running", None, ""),
    "nor excused by it": (
        retried_ray(lambda story: story.loses(50, "first")).status(9000, jobDeploymentStatus="Failed", jobStatus="FAILED", rayClusterName="second", message="Job entrypoint command failed with exit code 1"), "failed", "exit-code", "entrypoint"),
    "an Argo task's exit hook does not tolerate its failure": (
        evicted_task({"children": ["h"]}, h={"boundaryID": "r", "phase": "Succeeded", "nodeFlag": {"hooked": True}}), "failed", "disrupted", "pod a"),
    "a containerSet is judged by its pod": (
        evicted_task(c={"type": "Container", "boundaryID": "a", "phase": "Failed"}), "failed", "disrupted", "pod a"),
    "a nested DAG whose failure is tolerated is not blamed": (after_a_nested_dag(), "failed", "exit-code", "code 3"),
    "a refusal that a step itself met is not Argo's": (
        Story("Workflow").event(5, "WorkflowNodeFailed", 'Failed node r.a: configmaps "x" is forbidden').status(31, phase="Succeeded"), "succeeded", None, ""),
    "a pod that a full quota refuses is waited for": (
        pytorch().event(1, "FailedCreatePod", QUOTA), "running", "quota-full", "pods of PyTorchJob r count"),
    "until it is made": (
        pytorch().event(1, "FailedCreatePod", QUOTA).starts(60, "worker-1"), "running", None, ""),
    "or the operator has stopped asking": (
        pytorch().event(1, "FailedCreatePod", QUOTA).status(3600), "running", None, ""),
    "a job that its operator rejects and ignores": (
        Story("MPIJob").event(1, "MPIJobFailedValidation", "no Launcher"), "failed", "resource-invalid", "no Launcher"),
    "a Ray worker may crash a few times": (
        ray_with_a_worker_that_crashes(2), "running", "crash-loop", "worker"),
    "but not for ever": (
        ray_with_a_worker_that_crashes(5), "failed", "out-of-memory", "worker"),
    "a RayJob that KubeRay rejects": (
        Story("RayJob").status(1, jobDeploymentStatus="ValidationFailed", message="no head"), "failed", "resource-invalid", "no head"),
    "a JobSet names the Job that failed first": (
        jobset().exits(5, "a", 1).exits(5, "b", 4).ends(6, "Failed", message="failed (first failed job: r-b-0)"), "failed", "exit-code", "pod b"),
    "a JobSet whose pods have all ended but for their sidecars": (
        jobset().lingers(5, "a").lingers(60, "b"), "succeeded", None, ""),
    "one that still needs their places": (
        jobset(completions=2).lingers(5, "a").lingers(60, "b"), "failed", "invalid-spec", "sidecar"),
    "a TrainJob, which does not say how many pods it needs": (
        Story("TrainJob").starts(1, "node-0", "node").lingers(5, "node-0"), "failed", "invalid-spec", "sidecar"),
    "a JobSet whose Job is refused": (
        Story("JobSet").event(1, "JobCreationFailed", 'job "r-a-0" creation failed with error: Job.batch "r-a-0" is invalid: spec'), "failed", "manifest-invalid", "r-a-0"),
    "a Tekton task whose failure is tolerated is not blamed": (
        tekton().exits(5, "b", 4).ends(6, "Succeeded", "False", "Failed"), "failed", "exit-code", "code 4"),
    "a PipelineRun that Tekton rejects": (
        Story("PipelineRun").ends(1, "Succeeded", "False", "PipelineInvalidGraph", "a cycle"), "failed", "resource-invalid", "a cycle"),
    "a PipelineRun past its timeout": (
        tekton().loses(5, "b", evicted=False).ends(6, "Succeeded", "False", "PipelineRunTimeout"), "failed", "pod-deadline", "Timeout"),
    "an Argo DAG names no child": (dag("a", "b"), "failed", "exit-code", "code 3"),
    "nor says that a patch is wrong": (
        dag("a", message="Error applying PodSpecPatch"), "failed", "resource-invalid", "PodSpecPatch"),
    "or that a pod was refused": (
        dag("a", message='pods "b" is forbidden: violates PodSecurity "restricted"'), "failed", "pod-security", "restricted"),
    "Argo waits for a full quota": (
        Story("Workflow").status(1, phase="Running", nodes={"r": {"phase": "Pending", "message": QUOTA}}), "running", "quota-full", "quota"),
}  # fmt: skip


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", CASES)
async def test_the_outcome(name, order):
    story, state, rule, words = CASES[name]
    result = await replay(story.changes, order)
    assert (result.state, result.verdict and result.verdict[1]) == (state, rule)
    assert words in (result.facts.message if rule else "")
    assert rule or set(result.waits) <= {"quota-full"}


async def test_a_crash_that_was_got_over_before_an_adoption_is_not_held_against_the_job():
    story = replaces_worker(pytorch(), 100).status(900)
    assert (await replay(story.changes, adopt_at=500)).state == "running"
    assert (await replay(story.crashes(999, "master", 2).changes, adopt_at=500)).state == "failed"


@pytest.mark.parametrize(
    ("story", "field", "key"),
    [
        (jobset().exits(5, "b", 137, "OOMKilled").ends(6, "Failed"), "spec.replicatedJobs[1].template.spec.template.spec.containers[0]", "resources"),
        (tekton().exits(5, "b", 137, "OOMKilled").ends(6, "Succeeded", "False"), "spec.pipelineSpec.tasks[1].taskSpec.steps[0]", "computeResources"),
        (trainjob({"trainer": {}}), "spec.trainer", "resourcesPerNode"),
        (trainjob({"trainer": {"resourcesPerNode": {"limits": {"memory": "9Gi"}}}}), None, None),
        (trainjob({}), None, None),
        (spark().exits(5, "driver", 137, "OOMKilled").status(6, applicationState={"state": "FAILED"}), None, None),
    ],
)  # fmt: skip
async def test_memory_grows_where_the_manifest_sets_it_or_the_verdict_says_that_it_cannot(
    story, field, key
):
    facts = (await replay(story.changes)).facts
    judged = verdict(facts, limit=1, growth={"memory": Growth(factor=2, max="8Gi")})
    assert list(judged.resize) == ([field] if field else [])
    assert judged.message.endswith("gets 2Gi" if field else "the manifest does not set its size")
    if field:
        manifest, kind = copy.deepcopy(story.resource), OperatorConfig().kind_of(story.resource)
        sizes.apply(manifest, kind, judged.resize)
        assert dict(sizes.containers(manifest, kind))[field][key]["limits"] == {"memory": "2Gi"}
