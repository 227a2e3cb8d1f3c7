apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {name: everything, labels: {a: b}}
spec:
  entrypoint: main
  onExit: run
  hooks: {begun: {expression: 'workflow.status == "Running"', template: run}}
  arguments: {parameters: [{name: n, value: 2, enum: ["2"]}]}
  volumeClaimTemplates: [{metadata: {name: v}, spec: {resources: {requests: {storage: 1Gi}}}}]
  templateDefaults: {timeout: 1m}
  parallelism: 2
  templates:
    - name: main
      dag:
        target: b c
        tasks:
          - {name: a, template: run, hooks: {exit: {template: run}}}
          - name: b
            template: inner
            depends: a.Failed || a
            withSequence: {count: "{{workflow.parameters.n}}"}
            arguments: {artifacts: [{name: f, from: "{{tasks.a.outputs.artifacts.f}}", subPath: x}]}
          - {name: c, template: job, dependencies: [a], withParam: "{{tasks.a.outputs.result}}"}
      outputs: {parameters: [{name: p, valueFrom: {expression: tasks.a.outputs.parameters.p}}]}
    - name: inner
      inputs: {artifacts: [{name: f, optional: true}]}
      steps: [[{name: s, template: run, when: "{{workflow.name}} != x", continueOn: {failed: true}, withItems: [{a: 1}]}]]
    - name: run
      inputs: {parameters: [{name: x, default: "1"}], artifacts: [{name: r, path: r, mode: 493, raw: {data: a}}]}
      retryStrategy: {limit: 2, backoff: {duration: 1s}}
      podSpecPatch: '{"containers": [{"name": "main", "tty": true}]}'
      sidecars: [{name: s, image: a, mirrorVolumeMounts: true}]
      script:
        image: a
        command: [sh]
        source: echo {{inputs.parameters.x}}
        env: [{name: S, valueFrom: {secretKeyRef: {name: s, key: k}}}]
        resources: {limits: {memory: 1Gi}}
        volumeMounts: [{name: v, mountPath: /v}]
      outputs: {parameters: [{name: p, valueFrom: {path: p, default: d}}], artifacts: [{name: f, path: f}]}
    - name: job
      resource: {action: create, successCondition: status.a > 0, manifest: "{apiVersion: batch/v1, kind: Job}"}
      outputs: {parameters: [{name: n, valueFrom: {jsonPath: "{.metadata.name}"}}]}
