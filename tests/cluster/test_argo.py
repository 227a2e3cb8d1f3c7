"""The parts of a compiled Workflow that need pods."""

import os

import pytest

from tests.support.argo import workflow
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
