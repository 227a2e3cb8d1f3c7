"""The triggers service, which lets pipelines run unattended.

It stores pipelines (`deploying.py`), starts their runs (`firing.py`, with the rules in
`decisions.py`) and sends notifications (`notifier.py`). All its state is on the bus, so any number
of replicas can run.
"""
