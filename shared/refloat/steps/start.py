"""The program that Python is given: `start.py run STEP.json` or `start.py describe REQUEST.json`.

Python compiles a script each time, so this one only imports the module that does the work.
"""

import os
import sys

if __name__ == "__main__":
    # Refloat's own folder may be among other packages, which the user's code must not see.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    __import__("refloat")
    del sys.path[0]
    _, verb, request = sys.argv
    if verb == "run":
        from refloat.steps.runner import main
    else:
        from refloat.steps.describing import main
    sys.exit(main(request))
