# A Katib Experiment whose trial is a two-step Argo Workflow. It needs neither Katib nor Argo.
apiVersion: kubeflow.org/v1beta1
kind: Experiment
metadata: {name: two-steps}
spec:
  objective: {type: minimize, objectiveMetricName: loss}
  algorithm: {algorithmName: grid}
  parameters:
    - {name: width, parameterType: int, feasibleSpace: {min: "1", max: "5"}}
  trialTemplate:
    primaryContainerName: main
    primaryPodLabels: {step: benchmark}
    trialParameters: [{name: width, reference: width}]
    trialSpec:
      apiVersion: argoproj.io/v1alpha1
      kind: Workflow
      spec:
        entrypoint: main
        templates:
          - name: main
            steps:
              - - {name: train, template: train}
              - - name: benchmark
                  template: benchmark
                  arguments:
                    parameters: [{name: model, value: "{{steps.train.outputs.result}}"}]
          - name: train
            container:
              image: python:3.11
              command: [echo, "${trialParameters.width}"]
              resources: {limits: {nvidia.com/gpu: 1}}
          - name: benchmark
            metadata: {labels: {step: benchmark}}
            inputs: {parameters: [{name: model}]}
            script:
              image: python:3.11
              command: [python3]
              source: print("loss =", ({{inputs.parameters.model}} - 4) ** 2)
