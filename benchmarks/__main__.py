"""python -m benchmarks NAME [--json]"""

import argparse
import json
from importlib import import_module

from benchmarks.measure import format_row

# Each is a module whose `run()` yields rows. Only the selected module and its libraries are imported.
BENCHMARK_NAMES = ("supernet", "beam", "train", "prepare", "predict", "sweep", "scale", "many", "commands")

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("name", choices=BENCHMARK_NAMES)
parser.add_argument("--json", action="store_true")
arguments = parser.parse_args()
rows = import_module(f"benchmarks.{arguments.name}").run()
if arguments.json:
    print(json.dumps(list(rows), indent=1))
else:
    for row in rows:
        print(format_row(row), flush=True)
