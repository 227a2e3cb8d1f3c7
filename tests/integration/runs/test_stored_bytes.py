"""What a whole run stores does not grow with the number of tasks that read a value."""

import secrets

import pytest

from refloat import Refused
from refloat.client.sending import send_command
from refloat.protocol.events import RunRetryRequested

SIZE = 100_000


async def stored(runner, *streams):
    infos = [await runner.client._bus.js.stream_info(stream) for stream in streams]
    return sum(info.state.bytes for info in infos)


async def kept(runner):
    return await stored(runner, "REFLOAT_JOURNAL", "OBJ_REFLOAT_BLOBS")


async def test_a_parameter_that_many_items_read_is_stored_once_for_them(refloat):
    reader = {
        "for_each": list(range(10)),
        "env": {"A": "${{ params.text }}", "B": "${{ params.text }}", "N": "${{ item }}"},
        "script": f'test "$A" = "$B" -a ${{#A}} = {SIZE}',
    }
    source = {"params": {"text": ""}, "tasks": {"read": reader}}
    for _ in range(2):  # The second run has the id of the first, whose blobs are gone.
        run = await refloat.run(source, {"text": "x" * SIZE}, run_id="r")
        assert run.state == "succeeded"
        # The public events RunSubmitted and RunStarted each have a copy of their own.
        assert await kept(refloat) < 3 * SIZE + 100_000
        await refloat.client.delete("r")
        assert await kept(refloat) == 0


async def test_a_resume_does_not_store_the_source_and_the_plan_again(refloat):
    script = f"test $N = 3 # {secrets.token_hex(SIZE // 2)}"
    source = {
        "params": {"n": 0},
        "tasks": {"t": {"env": {"N": "${{ params.n }}"}, "script": script}},
    }
    run_id, sizes = (await refloat.run(source)).run_id, []
    for n in (1, 2, 3):
        await refloat.client.retry(run_id, params={"n": n})
        run = await refloat.wait(run_id)
        sizes.append(await kept(refloat))
    assert run.state == "succeeded"
    assert sizes[-1] - sizes[0] < SIZE / 2


async def test_readers_of_a_loops_outputs_add_no_copy(refloat):
    size = 2 * SIZE
    make = {
        "for_each": [1, 2, 3],
        "script": f'head -c {size} /dev/urandom | base64 -w0 | head -c {size} > "$REFLOAT_OUTPUTS/o"',
        "outputs": {"o": "str"},
    }
    read = {
        "for_each": "${{ tasks.make.outputs.o + tasks.make.outputs.o }}",
        "script": "true",
        "env": {"N": "${{ size(item) }}"},
    }
    assert (await refloat.run({"tasks": {"make": make, "read": read}})).state == "succeeded"
    assert await kept(refloat) < 3 * size + 100_000


async def test_a_refused_command_leaves_no_blob(start, runner):
    await start(min_free="1000Ti")
    source = f"tasks: {{t: {{command: ['true']}}}}  # {'x' * 3 * SIZE}"
    with pytest.raises(Refused, match="no room"):
        await runner.submit(source)
    with pytest.raises(Refused, match="no run"):
        await send_command(runner.client._bus, RunRetryRequested(run_id="r", source=source))
    assert await kept(runner) == 0
