"""The executor: runs attempts on a back end and reports what it saw.

It holds no policy. Whether a failure is tried again is for the retry service and the scheduler to
decide.

Start with service.py, which is handed attempts in the order that slots.py decides, and then read
attempts/runner.py, which follows one of them to its end. `backends` runs attempts as processes or
on Kubernetes, `storage` keeps artifacts and logs, and `metrics` reads what trials report.
"""
