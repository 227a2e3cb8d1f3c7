"""The pipelines of the chaos test. Every attempt records its start in `$SCRATCH/starts`.

Each function in KINDS takes a number, and returns the tasks, the expression for the run's output,
and the value that the output must have.
"""

RECORD = 'echo "$REFLOAT_RUN_ID/$REFLOAT_NODE_ID/$REFLOAT_ATTEMPT" >> "$SCRATCH/starts"\n'
OWN_FAULT = 7
"""The only exit code for which a user's budget may be charged."""


def task(script, **env):
    return {
        "script": f'{RECORD}{script} > "$REFLOAT_OUTPUTS/n"',
        "env": env,
        "outputs": {"n": "int"},
    }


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
    return tasks, read("c"), (n + 1) * 2


def fan_out(n):
    each = task("sleep 1; echo $((I * I))", I="${{ item }}") | {
        "for_each": [n, n + 1, n + 2, n + 3],
        "parallelism": 3,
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


def resumed(n):
    """The run fails once, and the test resumes it."""
    return (
        {"a": task(f"echo {n}"), "b": task(f"{fails_once('b')}echo $A", A=read("a"))},
        read("b"),
        n,
    )


def cancelled(n):
    return {"a": task("sleep 900; echo 0")}, read("a"), None


KINDS = (chain, fan_out, flaky, artifact, search, resumed, cancelled)


def pipeline(kind, n):
    tasks, output, expected = kind(n)
    return {
        "defaults": {"retry": {"system_limit": 100}},
        "tasks": tasks,
        "outputs": {"n": output},
    }, expected
