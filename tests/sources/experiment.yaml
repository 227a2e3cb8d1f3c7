apiVersion: kubeflow.org/v1beta1
kind: Experiment
metadata: {name: everything, namespace: kubeflow}
spec:
  objective: {type: maximize, goal: 0.9, objectiveMetricName: acc, additionalMetricNames: [loss], metricStrategies: [{name: loss, value: latest}]}
  algorithm: {algorithmName: cmaes, algorithmSettings: [{name: sigma, value: "0.1"}]}
  earlyStopping: {algorithmName: medianstop, algorithmSettings: [{name: start_step, value: "2"}]}
  maxTrialCount: 4
  maxFailedTrialCount: 1
  metricsCollectorSpec: {collector: {kind: File}, source: {fileSystemPath: {path: /a/b}, filter: {metricsFormat: ["(a)=(b)"]}}}
  parameters:
    - {name: a, parameterType: double, feasibleSpace: {min: "0.1", max: "1", step: "0.1", distribution: logUniform}}
    - {name: b, parameterType: discrete, feasibleSpace: {list: ["1"]}}
  trialTemplate:
    primaryContainerName: m
    primaryPodLabels: {a: b}
    successCondition: status.conditions.#(type=="Done")#
    trialParameters: [{name: a, reference: a}, {name: b, reference: b}, {name: c, reference: "${trialSpec.Labels[c]}"}]
    trialSpec:
      apiVersion: batch/v1
      kind: Job
      metadata: {labels: {c: d}}
      spec:
        template:
          spec: {containers: [{name: m, image: a, command: ["${trialParameters.a}", "${trialParameters.b}${trialParameters.c}"], env: [{name: A, value: b}]}]}
