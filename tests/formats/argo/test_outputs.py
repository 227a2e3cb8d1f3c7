"""What a step leaves behind reaches later steps as it does in Argo."""

import pytest

from tests.support.argo import ECHO, workflow


async def test_a_failed_step_has_the_outputs_that_it_wrote(refloat):
    source = workflow(
        """
        templates:
        - name: main
          steps:
          - - {name: one, template: exit, continueOn: {failed: true}, arguments: {parameters: [{name: code, value: 3}]}}
            - {name: some, template: exit, continueOn: {failed: true}, withItems: [0, 4, 0], arguments: {parameters: [{name: code, value: "{{item}}"}]}}
          - - name: tell
              template: echo
              arguments:
                parameters:
                - name: text
                  value: "{{steps.one.exitCode}} {{steps.one.outputs.parameters.why}} {{steps.one.outputs.result}} {{steps.some.outputs.parameters.why}}"
        - name: exit
          inputs: {parameters: [{name: code}]}
          container: {image: busybox, command: [sh, -c, "echo code-$0 > why; echo printed; exit $0", "{{inputs.parameters.code}}"]}
          outputs: {parameters: [{name: why, valueFrom: {path: why}}]}
        """,
        ECHO,
    )
    run = await refloat.run(source)
    assert run.node("tell").outputs == {"said": '3 code-3 printed ["code-0","code-0"]'}, run.cause


async def test_a_folder_keeps_its_links(refloat):
    source = workflow("""
        templates:
        - name: main
          steps:
          - - {name: make, template: make}
          - - name: read
              template: read
              arguments:
                artifacts:
                - {name: near, from: "{{steps.make.outputs.artifacts.data}}"}
                - {name: far, from: "{{steps.make.outputs.artifacts.data}}"}
        - name: make
          container:
            image: busybox
            command: [sh, -c, "mkdir -p real/sub; echo A > real/a; ln -s ../a real/sub/.best; ln -s /nowhere real/broken; ln -s . real/loop; ln -s real data"]
          outputs: {artifacts: [{name: data, path: data}]}
        - name: read
          inputs: {artifacts: [{name: near, path: near}, {name: far, path: /mnt/far}]}
          container:
            image: busybox
            command: [sh, -c, "for d in near /mnt/far; do readlink $d/sub/.best $d/broken $d/loop; cat $d/sub/.best; done"]
    """)
    run = await refloat.run(source)
    assert (await refloat.log(run, "read")).split() == ["../a", "/nowhere", ".", "A"] * 2, run.cause


@pytest.mark.slow
async def test_a_server_that_is_left_running_does_not_hold_up_the_result(refloat):
    source = workflow("""
        templates:
        - name: main
          steps: [[{name: a, inline: {container: {image: busybox, command: [sh, -c, "sleep 600 & echo up"]}}}]]
          outputs: {parameters: [{name: said, valueFrom: {parameter: "{{steps.a.outputs.result}}"}}]}
    """)
    assert (await refloat.run(source)).outputs == {"said": "up"}
