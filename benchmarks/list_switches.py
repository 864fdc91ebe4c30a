"""Write an engine's switches.json, by which `plan` knows what it can tap where it is not installed.

Run it for each version that we move to, where that is installed: python -m benchmarks.list_switches sglang
"""

import importlib
import json
import re
import sys
from pathlib import Path

from actors.engines.source import source_root

WHOLE_MODEL = re.compile(r"For[A-Z]|LMHead|Chat|LM$|VL$")


def listing(engine: str) -> dict[str, str]:
    """Return the classes that have each set of switches."""
    reader = importlib.import_module(f"actors.engines.{engine}.switches")
    root = source_root(engine)
    found: dict[str, list[str]] = {}
    for name in sorted(filter(WHOLE_MODEL.search, reader.classes(root))):
        if (switches := reader.read_switches(root, name)) is not None:
            found.setdefault(" ".join(sorted(switches)), []).append(name)
    return {switches: " ".join(names) for switches, names in sorted(found.items())}


def listed_file(engine: str) -> Path:
    return Path(__file__).parents[1] / "actors/engines" / engine / "switches.json"


if __name__ == "__main__":
    listed_file(sys.argv[1]).write_text(json.dumps(listing(sys.argv[1]), indent=1) + "\n")
