# The second trial fails on its first attempt, and the experiment fails with it.
apiVersion: kubeflow.org/v1beta1
kind: Experiment
metadata: {name: widths}
spec:
  objective: {type: maximize, objectiveMetricName: score}
  algorithm: {algorithmName: grid}
  parallelTrialCount: 1
  maxTrialCount: 3
  maxFailedTrialCount: 1
  parameters:
    - {name: width, parameterType: int, feasibleSpace: {min: "1", max: "3"}}
  trialTemplate:
    primaryContainerName: main
    trialParameters: [{name: width, reference: width}]
    trialSpec:
      apiVersion: batch/v1
      kind: Job
      spec:
        template:
          spec:
            restartPolicy: Never
            containers:
              - name: main
                image: busybox
                command:
                  - sh
                  - -c
                  - test $0 != 2 -o $REFLOAT_ATTEMPT -gt 1 && echo score=$0
                  - ${trialParameters.width}
