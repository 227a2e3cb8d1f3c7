"""The parts of a compiled Workflow that need pods."""

import asyncio
import os

import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.argo import workflow
from tests.support.crds import establish, schemaless
from tests.support.kubernetes import Cluster, manifest

pytestmark = pytest.mark.cluster


async def test_volumes_sidecars_patches_and_resource_templates(refloat, cluster, volume):
    await volume("argo-shared")
    refloat.configure(allow={"kinds": ["Job.batch", "ConfigMap", "PersistentVolumeClaim"]})
    await cluster.apply(manifest("v1", "Secret", "words", stringData={"word": "hush"}))
    source = workflow("""
        arguments: {parameters: [{name: tries, value: 0}, {name: text, value: 'a: "b"'}]}
        volumeClaimTemplates:
        - metadata: {name: shared}
          spec: {storageClassName: argo-shared, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
        volumes: [{name: words, secret: {secretName: words}}]
        templates:
        - name: main
          dag:
            tasks:
            - {name: write, template: write}
            - {name: job, template: job}
            - {name: map, template: map}
            - {name: read, template: read, depends: write && map, arguments: {parameters: [{name: map, value: "{{tasks.map.outputs.parameters.name}}"}]}}
          outputs:
            parameters:
            - {name: read, valueFrom: {parameter: "{{tasks.read.outputs.result}}"}}
            - {name: file, valueFrom: {parameter: "{{tasks.write.outputs.parameters.file}}"}}
            - {name: done, valueFrom: {parameter: "{{tasks.job.outputs.parameters.done}}"}}
        - name: write
          podSpecPatch: '{"containers": [{"name": "main", "env": [{"name": "PATCHED", "value": "{{workflow.parameters.text}}"}]}]}'
          sidecars: [{name: side, image: "python:3.11", mirrorVolumeMounts: true, command: [sh, -c, 'trap exit TERM; echo side > /shared/side; sleep 600 & wait']}]
          container:
            image: python:3.11
            command: [sh, -c, 'until [ -e /shared/side ]; do sleep 0.1; done; cat /words/word > /shared/word; echo "$PATCHED" > /tmp/out']
            volumeMounts: [{name: shared, mountPath: /shared}, {name: words, mountPath: /words}]
          outputs: {parameters: [{name: file, valueFrom: {path: /tmp/out}}]}
        - name: read
          inputs: {parameters: [{name: map}]}
          container:
            image: python:3.11
            command: [sh, -c, 'echo $(cat /shared/side /shared/word) "$TEXT" {{workflow.namespace}}']
            env: [{name: TEXT, valueFrom: {configMapKeyRef: {name: "{{inputs.parameters.map}}", key: text}}}]
            volumeMounts: [{name: shared, mountPath: /shared}]
        - name: map
          resource:
            action: create
            manifest: |
              apiVersion: v1
              kind: ConfigMap
              metadata: {generateName: made-}
              data:
                text: {{workflow.parameters.text}}
          outputs: {parameters: [{name: name, valueFrom: {jsonPath: "{.metadata.name}"}}]}
        - name: job
          resource:
            action: create
            setOwnerReference: true
            successCondition: status.succeeded > 0
            failureCondition: status.failed > 3
            manifest: |
              apiVersion: batch/v1
              kind: Job
              metadata: {generateName: pi-}
              spec:
                backoffLimit: {{workflow.parameters.tries}}
                template: {spec: {containers: [{name: pi, image: "python:3.11", command: [echo, "3.14"]}], restartPolicy: Never}}
          outputs: {parameters: [{name: done, valueFrom: {jqFilter: .status.succeeded}}]}
    """)
    run = await refloat.run(source)
    assert run.outputs == {
        "read": f'side hush a: "b" {cluster.namespace}',
        "file": 'a: "b"',
        "done": "1",
    }, (run.problems, run.cause)
    assert [
        claim for claim in cluster.get("pvc") if "deletionTimestamp" not in claim["metadata"]
    ] == []
    assert len(cluster.get("configmaps")) == 2
    await cluster.wait_until_empty("jobs")


async def test_a_workflow_runs_in_its_own_namespace(refloat, cluster):
    team = Cluster(os.environ["REFLOAT_TEST_KUBECONFIG"])
    source = workflow("""
        templates:
        - name: main
          container:
            image: python:3.11
            envFrom: [{secretRef: {name: words}}]
            env:
            - {name: OWN, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: BOTH, value: "$(OWN) {{workflow.namespace}}"}
            command: [sh, -c, 'echo "$0 $BOTH" > /tmp/out', "$(word)"]
          outputs: {parameters: [{name: said, valueFrom: {path: /tmp/out}}]}
    """).replace("test-", f"test-, namespace: {team.namespace}")
    try:
        await cluster.apply(manifest("v1", "Secret", "words", stringData={"word": "other"}))
        await team.apply(manifest("v1", "Secret", "words", stringData={"word": "own"}))
        (problem,) = (await refloat.run(source)).problems
        assert problem.path == "metadata.namespace"
        refloat.configure(allow={"namespaces": [team.namespace]})
        run = await refloat.run(source)
        said = f"own {team.namespace} {team.namespace}"
        assert run.outputs == {"said": said}, (run.problems, run.cause)
    finally:
        team.close()


async def test_a_set_of_containers_from_a_template_in_the_cluster(refloat, cluster):
    await establish(cluster, schemaless("argoproj.io", "v1alpha1", "WorkflowTemplate"))
    template = yaml.safe_load("""
        name: set
        inputs: {parameters: [{name: code}], artifacts: [{name: a, path: /w/in, raw: {data: in}}]}
        volumes: [{name: w, emptyDir: {}}]
        outputs: {parameters: [{name: all, globalName: all, valueFrom: {path: /w/all}}]}
        containerSet:
          volumeMounts: [{name: w, mountPath: /w}]
          retryStrategy: {retries: 2}
          containers:
          - {name: a, image: "python:3.11", command: [sh, -c, 'until [ -e /w/b ]; do sleep 0.1; done; cat /w/in > /w/a; echo from a; exit {{inputs.parameters.code}}']}
          - {name: b, image: "python:3.11", args: [sh, -c, '[ -e /w/once ] || { touch /w/once; exit 1; }; echo b > /w/b']}
          - {name: main, image: "python:3.11", dependencies: [a, b], command: [sh, -c, 'cat /w/a /w/b > /w/all']}
    """)
    spec = {"entrypoint": "set", "templates": [template]}
    await cluster.apply(manifest("argoproj.io/v1alpha1", "WorkflowTemplate", "lib", spec=spec))
    refloat.configure(argo={"images": {"python:3.11": {"entrypoint": ["env"]}}})
    source = (
        "apiVersion: argoproj.io/v1alpha1\nkind: Workflow\nspec: {workflowTemplateRef: {name: lib}}"
    )
    good, bad = await asyncio.gather(*(refloat.run(source, {"code": code}) for code in "03"))
    assert good.outputs["all"] == "inb", (good.problems, good.cause)
    assert "from a" in await refloat.log(good, "set")
    assert "exited with code 3" in bad.cause.message


async def test_a_request_is_made_from_a_pod_and_a_secret_is_read_for_an_artifact(refloat, cluster):
    received = []

    async def answer(request):
        received.append(request.headers["Authorization"])
        return web.Response(text="fetched")

    app = web.Application()
    app.router.add_get("/", answer)
    await cluster.apply(
        manifest("v1", "Secret", "web", stringData={"user": "a", "word": "hush-hush"})
    )
    refloat.configure(argo={"http_image": "python:3.11"}, allow={"hosts": ["127.0.0.1"]})
    auth = "{basicAuth: {usernameSecret: {name: web, key: user}, passwordSecret: {name: web, key: word}}}"
    async with TestServer(app, host="127.0.0.1") as server:
        source = workflow(f"""
            templates:
            - name: main
              steps:
              - - {{name: ask, continueOn: {{failed: true}}, inline: {{http: {{url: "http://127.0.0.1:1"}}}}}}
                - {{name: read, template: read}}
            - name: read
              inputs: {{artifacts: [{{name: a, path: /a, http: {{url: "{server.make_url("/")}", auth: {auth}}}}}]}}
              container: {{image: "python:3.11", command: [cat, /a]}}
        """)
        run = await refloat.run(source)
    assert run.state == "succeeded", (run.problems, run.cause)
    assert (await refloat.log(run, "read"), received) == ("fetched", ["Basic YTpodXNoLWh1c2g="])
    assert "Connection refused" in run.node("ask").attempts[0].failure.message
