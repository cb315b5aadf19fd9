"""python -m tests.benchmarks [section ...]"""

import importlib
import sys

SECTIONS = {"untraced": "calls", "traced": "calls", "adapters": "adapters", "stores": "stores"}

for section in sys.argv[1:] or SECTIONS:
    getattr(importlib.import_module(f"tests.benchmarks.{SECTIONS[section]}"), section)()
