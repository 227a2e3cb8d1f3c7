"""Runs the chosen parts. It is started by benchmarks/run, which describes them."""

import argparse
from importlib import import_module

PARTS = {
    "engines": "compare",
    "kfp": "kfp_chain",
    "steps": "steps",
    "flyte": "flyte",
    "start": "start",
    "pods": "pods",
    "warm": "warm",
    "search": "search",
    "tuning": "tuning",
    "scale": "scale",
    "million": "million",
    "isolation": "isolation",
    "unattended": "unattended",
    "listing": "listing",
}

parser = argparse.ArgumentParser(prog="benchmarks/run")
parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
parser.add_argument("--rounds", type=int, default=5)
arguments = parser.parse_args()
if unknown := set(arguments.parts) - PARTS.keys():
    parser.error(f"there is no part {unknown.pop()}. The parts are {', '.join(PARTS)}.")
for part in arguments.parts or PARTS:
    print(f"\n## {part}", flush=True)
    import_module(f"benchmarks.{PARTS[part]}").main(arguments.rounds)
