"""Keeps an artifact that a Python component wrote outside its outputs folder.

A component may move an output anywhere, through `set_path` or a new `uri`, and such a file would be
lost with its container or sandbox. So the command runs under a small Python program, which
afterwards reads the component's report and copies those files into the outputs folder. Any image
that can run the SDK has the Python for it.
"""

from typing import Final

from refloat.plan.model import Task
from refloat.plan.terms import Read

# This text is part of the task's command, and so of its identity. After any edit, even to a
# comment, stored results of these tasks are no longer kept or found in the cache.
_PROGRAM: Final = """
import json, os, re, shutil, signal, subprocess, sys
report_file = sys.argv[1]
child = subprocess.Popen(sys.argv[2:])
# A container's first process must pass the signal on. A process group gets it as a whole.
signal.signal(signal.SIGTERM, lambda *_: os.getppid() == 0 and child.terminate())
code = child.wait()
if code < 0:
    if -code != signal.SIGKILL:
        signal.signal(-code, signal.SIG_DFL)
    os.kill(os.getpid(), -code)
if code or not os.path.exists(report_file):
    sys.exit(128 - code if code < 0 else code)
with open(report_file) as stream:
    report = json.load(stream)
outputs, root = os.path.dirname(report_file), os.path.dirname(os.environ["REFLOAT_OUTPUTS"])
kept = (outputs + "/", root + "/outputs/", root + "/inputs/")
for name, listed in report.get("artifacts", {}).items():
    record = listed["artifacts"][0]
    source = record.get("custom_path") or record["uri"]
    # The SDK gives a bucket's URI a path under /gcs, /s3 or /minio.
    source = re.sub("^(gcs|s3|minio)://", r"/\\1/", re.sub("^gs:", "gcs:", source))
    if os.path.exists(source) and not (os.path.abspath(source) + "/").startswith(kept):
        os.mkdir(os.path.join(outputs, name + ".moved"))
        target = os.path.join(outputs, name + ".moved", os.path.basename(os.path.abspath(source)))
        (shutil.copytree if os.path.isdir(source) else shutil.copy)(source, target)
        record["custom_path"] = target
with open(report_file, "w") as stream:
    json.dump(report, stream)
"""


def collect_moved_outputs(task: Task) -> None:
    report = Read(address=("attempt", "report"))
    task.command = ["python3", "-IS", "-c", _PROGRAM, report, *task.command]
