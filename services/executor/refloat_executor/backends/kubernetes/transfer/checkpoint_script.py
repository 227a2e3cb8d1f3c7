"""The shell scripts that send and restore a checkpoint, for a helper that has no Python.

`SEND` does what `stable_copy` does with `in_place`, and that module explains the method.
"""

from typing import Final

from refloat.protocol.file_trees import LINK_SUFFIX
from refloat_executor.backends.kubernetes.pods.manifest import ROOT
from refloat_executor.storage import stable_copy

FINGERPRINT_BYTES: Final = 32
SEND: Final = f"""
cd {ROOT}
copy=$(mktemp -d scratch/copy-XXXXXX) || exit
trap 'rm -rf "$copy"' EXIT
trap 'exit 1' PIPE
ulimit -n "$(ulimit -Hn)" 2>/dev/null
fail() {{ echo "$1" >&2; exit 1; }}
stamps() {{ find "$@" | md5sum | cut -c-{FINGERPRINT_BYTES}; }}
fingerprint() {{ stamps checkpoint -exec stat -c '%n %s %y %i' {{}} +; }}
held() {{ stamps "$copy" -type l -exec stat -L -c '%s %y' {{}} +; }}
take() {{
    mkdir "$copy/$1" || return
    for path in "$1"/* "$1"/.[!.]* "$1"/..?*; do
        echo >&2  # The executor takes a long silence for a dead connection.
        if [ -L "$path" ]; then
            printf %s "$(readlink "$path")" > "$copy/$path{LINK_SUFFIX}"
        elif [ -d "$path" ]; then
            [ -r "$path" ] || fail "the folder $path cannot be read"
            take "$path"
        elif [ -f "$path" ]; then
            size=$(stat -c %s "$path") || return
            if [ "$size" -le {stable_copy.LARGEST_COPIED} ] && [ "$size" -le "$room" ]; then
                room=$((room - size))
                cp -p "$path" "$copy/$path"
            else
                fd=$((fd + 1))
                eval "command exec $fd<\\"\\$path\\"" && ln -s "/proc/$$/fd/$fd" "$copy/$path"
            fi
        elif [ -e "$path" ]; then
            fail "$path is a special file"
        fi || return
    done
}}
for try in $(seq {stable_copy.TRIES}); do
    before=$(fingerprint)
    [ "$before" = "$last" ] && {{ printf %s "$last"; exit; }}
    rm -rf "$copy/checkpoint"
    room={stable_copy.COPIED_BYTES} fd=99
    take checkpoint
    status=$? taken=$(held)
    if [ "$(fingerprint)" = "$before" ]; then
        [ $status = 0 ] || exit 1
        printf %s "$before"
        tar -ch -C "$copy" checkpoint
        status=$?
        [ "$(held)" = "$taken" ] || fail "{stable_copy.REWRITTEN}"
        exit $status
    fi
    sleep {stable_copy.PAUSE}
done
fail "{stable_copy.KEPT_CHANGING}"
"""
"""Prints the fingerprint of the checkpoint folder, and then the folder as a tar stream.

The caller sets `$last` to the fingerprint of the last save, and no stream follows if that is
unchanged. The stream is of one moment only if the script succeeds.
"""
RESTORE_LINKS: Final = f"""
find {ROOT}/checkpoint -name '*{LINK_SUFFIX}' -exec sh -ec \\
    'for f; do ln -sfn -- "$(cat "$f")" "${{f%{LINK_SUFFIX}}}"; rm "$f"; done' sh {{}} +
"""
"""Turns the files that stand for symbolic links in a saved checkpoint back into links."""
