"""Arranges the containers of a `containerSet`, which all run in one pod.

One of them is the task itself, and the others are its peers. Each runs under a small script that
waits for its dependencies, and leaves its exit code in a shared folder. The task's own script then
waits for all of them, shows their logs, and exits with the first failure. So, as in Argo, one
container's failure does not cut the others short.
"""

from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Final

from refloat.common.durations import parse_duration
from refloat.common.problems import quote, suggest
from refloat.documents.fields import Place, number
from refloat_compiler.capabilities import USE_KUBERNETES
from refloat_compiler.frontends.argo.fields import by_name, read_fields
from refloat_compiler.frontends.argo.scope import Scope
from refloat_compiler.frontends.common.context import CompileContext
from refloat_compiler.frontends.common.fields import child, items, make_place, text

VOLUME: Final = "container-set"
_FOLDER: Final = f"/refloat-{VOLUME}"
_TRIES: Final = number("int", 0, 1_000_000, "It is how often a command may run.")
# A container whose dependency has failed exits with 64, as in Argo.
_MEMBER: Final = """name=$1 needs=$2 tries=$3 pause=$4 others=$5; shift 5
trap 'kill $task 2>/dev/null; exit 143' TERM INT
await() { until [ -s FOLDER/$1.code ]; do sleep 0.1 2>/dev/null || sleep 1; done; }
START
code=0
for other in $needs; do
  await $other; read code < FOLDER/$other.code
  [ $code = 0 ] || { echo "$name does not run, because $other has failed" >&2; code=64; break; }
done
[ $code != 0 ] || until
  "$@" & task=$!
  wait $task; code=$?; tries=$((tries - 1))
  [ $code = 0 ] || [ $code = 127 ] || [ $tries -le 0 ]
do sleep $pause; done
END""".replace("FOLDER", _FOLDER)
_TASK: Final = _MEMBER.replace("START", f"echo 0 > {_FOLDER}/_inputs.code").replace(
    "END",
    f"""echo $code > {_FOLDER}/$name.code
for other in $others; do
  await $other; read theirs < {_FOLDER}/$other.code
  echo "--- $other exited with code $theirs ---" >&2; cat {_FOLDER}/$other.log >&2
  if [ $theirs != 0 ] && [ $theirs != 64 -o $code = 0 ] && [ $code = 0 -o $code = 64 ]; then
    code=$theirs
  fi
done
exit $code""",
)
_PEER: Final = _MEMBER.replace("START", f"exec > {_FOLDER}/$name.log 2>&1; await _inputs").replace(
    "END", f"echo $code > {_FOLDER}/$name.code"
)


@dataclass
class ContainerSet:
    main: Place
    """The container that is the task: the one named `main`, or else the first."""
    prefix: list[str]
    """The words that go before its command."""
    peers: list[Place]
    """The other containers, whose commands have their own such words."""
    without_command: list[str]


def read_container_set(
    place: Place, scope: Scope, context: CompileContext, *, has_files: bool
) -> ContainerSet:
    """`has_files` says whether the template has input artifacts or any outputs."""
    fields = read_fields(place, ("containers", "volumeMounts", "retryStrategy"), context)
    containers = by_name(items(fields.get("containers")))
    if not containers:
        place.problem("the set has no containers", "List them under `containers`.")
        return ContainerSet(make_place(place, {"image": "none", "command": ["none"]}), [], [], [])
    if has_files and "main" not in containers:
        place.problem("only the container `main` has inputs and outputs", "Give one that name.")
    needs = _dependencies(containers)
    retry = read_fields(fields.get("retryStrategy"), ("retries", "duration"), context)
    tries = scope.read_static(retry.get("retries"), _TRIES) or 1
    pause = scope.read_static(retry.get("duration"), parse_duration) or 0
    first = "main" if "main" in containers else next(iter(containers))
    others = [name for name in containers if name != first]
    is_plain = not others and tries == 1
    mounts: list[object] = [*items(fields.get("volumeMounts"))]
    if not is_plain and context.capabilities.runs_pods:
        mounts.append({"name": VOLUME, "mountPath": _FOLDER})
    elif not is_plain:
        place.problem("a set of containers, or one with retries, needs a pod", USE_KUBERNETES)

    def prefix(name: str, script: str) -> list[str]:
        settings = (name, " ".join(needs[name]), str(tries), f"{pause:g}", " ".join(others))
        return ["sh", "-c", script, "sh", *settings]

    def container(name: str) -> Place:
        own: dict[str, object] = {**containers[name].entries()}
        own.pop("dependencies", None)
        if listed := [*items(containers[name], "volumeMounts"), *mounts]:
            own["volumeMounts"] = listed
        if name != first:
            own["command"] = [*prefix(name, _PEER), *items(containers[name], "command")]
        return make_place(containers[name], own)

    return ContainerSet(
        container(first),
        [] if is_plain else prefix(first, _TASK),
        [container(name) for name in others],
        [name for name in others if not items(containers[name], "command")],
    )


def _dependencies(containers: dict[str, Place]) -> dict[str, list[str]]:
    needs: dict[str, list[str]] = {name: [] for name in containers}
    for name, container in containers.items():
        for place in items(container, "dependencies"):
            if (other := text(place)) in containers:
                needs[name].append(other)
            else:
                fix = suggest(other, containers, "containers")
                place.problem(f"there is no container {quote(other)}", fix)
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        place = child(containers[cycle[0]], "dependencies") or containers[cycle[0]]
        place.problem(f"a cycle: {' waits for '.join(cycle)}", "Remove one of these dependencies.")
    return needs
