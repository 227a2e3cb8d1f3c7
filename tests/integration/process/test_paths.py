"""Inputs and outputs at absolute paths."""

from tests.support.argo import workflow
from tests.support.kfp import compile_to
from tests.support.pipelines import verdicts


def passing_a_file(made_at, read_at):
    return workflow(f"""
        templates:
        - name: main
          steps:
          - - {{name: make, template: make}}
          - - name: read
              template: read
              arguments: {{artifacts: [{{name: file, from: "{{{{steps.make.outputs.artifacts.file}}}}"}}]}}
        - name: make
          container: {{image: busybox, command: [sh, -c, 'echo made >> {made_at}']}}
          outputs: {{artifacts: [{{name: file, path: {made_at}}}]}}
        - name: read
          inputs: {{artifacts: [{{name: file, path: {read_at}}}]}}
          container: {{image: busybox, command: [cat, {read_at}]}}
        """)


async def test_a_step_has_its_paths_whatever_the_machine_has_there(user, refloat, tmp_path):
    (tmp_path / "link").symlink_to(user / ".aws")
    run = await refloat.run(passing_a_file(tmp_path / "link/credentials", "/bin/refloat-test-file"))

    assert run.state == "succeeded", (run.problems, run.cause)
    assert await refloat.log(run, "read") == "made\n"
    assert (user / ".aws/credentials").read_text() == "mine"


async def test_without_a_sandbox_an_absolute_path_is_refused(no_sandbox, start, runner, tmp_path):
    await start()
    run = await runner.run(passing_a_file(tmp_path / "made", "read"))

    assert verdicts(run.node("make")) == [("fatal", "invalid-spec")]
    assert "--backend kubernetes" in run.cause.advice
    assert not (tmp_path / "made").exists()


async def test_an_output_may_be_a_link_into_the_sandbox(refloat, tmp_path):
    script = 'echo inside > /tmp/real; ln -s /tmp/real /tmp/link; ln -sf /tmp/link "$REFLOAT_OUTPUTS/said"'
    run = await refloat.run(compile_to(tmp_path, "common:shell"), {"script": script})
    assert run.outputs == {"said": "inside\n"}
