"""The pipelines of the chaos test. Every attempt records its start in `$SCRATCH/starts`.

Each function in KINDS takes a number, and returns the tasks, the expression for the run's output,
and the value that the output must have.
"""

import json

from refloat.bus.connection import INLINE_BYTES

RECORD = 'folder=${REFLOAT_OUTPUTS%/*}; echo "$REFLOAT_RUN_ID/${folder##*/}" >> "$SCRATCH/starts"\n'
"""An attempt's folder is named by its label, which differs even between runs with the same id."""
OWN_FAULT = 7
"""The only exit code for which a user's budget may be charged."""
CONFIG = "pools: {few: 6}"
"""The operator's file."""
BUNDLED = "one.txt"
"""A file beside the pipelines, which holds the number 1."""


def task(script, **env):
    return {
        "script": f'{RECORD}{script} > "$REFLOAT_OUTPUTS/n"',
        "env": env,
        "outputs": {"n": "int"},
    }


def forked(expression, sleep=0, **env):
    code = f"""if True:
        import os, time
        env, folder = os.environ, os.path.dirname(os.environ["REFLOAT_OUTPUTS"])
        with open(env["SCRATCH"] + "/starts", "a") as starts:
            starts.write(env["REFLOAT_RUN_ID"] + "/" + os.path.basename(folder) + "\\n")
        time.sleep({sleep})
        open(folder + "/outputs/n", "w").write(str({expression}))
    """
    command = ["python3", "-c", code]
    return {"command": command, "env": env, "outputs": {"n": "int"}, "reuse": {"idle": "1s"}}


def fails_once(name):
    flag = f'"$SCRATCH/$REFLOAT_RUN_ID-{name}"'
    return f"[ -e {flag} ] || {{ touch {flag}; exit {OWN_FAULT}; }}; "


def read(task):
    return f"${{{{ tasks.{task}.outputs.n }}}}"


def chain(n):
    tasks = {
        "a": task(f"echo {n}"),
        "b": task("sleep 3; echo $((A + 1))", A=read("a")),
        "c": task("echo $((B * 2))", B=read("b")),
    }
    if n % 2:
        tasks["b"] = forked('int(env["A"]) + 1', sleep=3, A=read("a"))
    return tasks, read("c"), (n + 1) * 2


def fan_out(n):
    each = task("sleep 1; echo $((I * I))", I="${{ item }}") | {
        "for_each": [n, n + 1, n + 2, n + 3],
        "parallelism": 3,
        "pool": "few",
    }
    return {"each": each}, read("each"), [(n + i) ** 2 for i in range(4)]


def flaky(n):
    return (
        {
            "a": task(f"{fails_once('a')}echo {n}")
            | {"retry": {"limit": 1, "backoff": 1}, "timeout": 600}
        },
        read("a"),
        n,
    )


def artifact(n):
    make = task(f"seq {n + 1}") | {"outputs": {"n": "path"}}
    return {"make": make, "count": task('wc -l < "$F"', F=read("make"))}, read("count"), n + 1


def search(n):
    study = {"space": {"x": [n + 2, n, n + 1]}, "minimize": "n", "algorithm": "grid"}
    return (
        {"tune": task("echo $X", X="${{ item.x }}") | {"search": study, "parallelism": 2}},
        "${{ tasks.tune.outputs.best.params.x }}",
        n,
    )


def bundled(n):
    """Its file is stored as a blob."""
    return {"a": task(f"echo $(({n} + $(cat {BUNDLED})))") | {"files": [BUNDLED]}}, read("a"), n + 1


def large(n):
    """Its source is padded, so its submission is stored as a blob."""
    return {"a": task(f"sleep 2; echo {n}")}, read("a"), n


def resumed(n):
    """The run fails once, and the test resumes it."""
    return (
        {"a": task(f"echo {n}"), "b": task(f"{fails_once('b')}echo $A", A=read("a"))},
        read("b"),
        n,
    )


def approved(n):
    """The test answers it."""
    return (
        {"ask": {"approval": {"inputs": {"n": "int"}}}, "a": task("echo $N", N=read("ask"))},
        read("a"),
        n,
    )


def cancelled(n):
    return {"a": task("sleep 900; echo 0")}, read("a"), None


KINDS = (chain, fan_out, flaky, artifact, search, bundled, large, resumed, approved, cancelled)


def pipeline(kind, n):
    """Returns the pipeline's text, and the output that its run must have."""
    tasks, output, expected = kind(n)
    source = {
        "defaults": {"retry": {"system_limit": 100}},
        "tasks": tasks,
        "outputs": {"n": output},
    }
    padding = f"# {'.' * INLINE_BYTES}\n" if kind is large else ""
    return padding + json.dumps(source), expected
