"""The program that Python is given: `start.py VERB ARGUMENT`, such as `start.py run STEP.json`.

Python compiles a script each time, so this one only imports the module that does the work.
"""

import os
import sys

PROGRAMS = {
    "run": "runner",
    "describe": "describing",
    "install": "packages",
    "fork": "workers.fork_server",
    "agent": "workers.agent",
}

if __name__ == "__main__":
    # Refloat's own folder may be among other packages, which the user's code must not see.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    __import__("refloat")
    del sys.path[0]
    _, verb, request = sys.argv
    sys.exit(__import__(f"refloat.steps.{PROGRAMS[verb]}", fromlist=["main"]).main(request))
