apiVersion: argoproj.io/v1alpha1
kind: Workflow
metadata: {generateName: handover-}
spec:
  entrypoint: main
  templates:
    - name: main
      steps:
        - - {name: write, template: write}
        - - name: read
            template: read
            arguments:
              parameters: [{name: count, value: "{{steps.write.outputs.result}}"}]
              artifacts: [{name: model, from: "{{steps.write.outputs.artifacts.model}}"}]
      outputs:
        parameters: [{name: read, valueFrom: {parameter: "{{steps.read.outputs.result}}"}}]
    - name: write
      container: {image: busybox, command: [sh, -c, "echo weights > model; echo 1"]}
      outputs: {artifacts: [{name: model, path: model}]}
    - name: read
      inputs: {parameters: [{name: count}], artifacts: [{name: model, path: given}]}
      script:
        image: busybox
        command: [sh]
        source: test $REFLOAT_ATTEMPT -gt 1 && echo "$(cat given) {{inputs.parameters.count}}"
