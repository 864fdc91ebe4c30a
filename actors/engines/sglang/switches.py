"""Ask SGLang how it can tap a target."""

import re
from functools import cache
from pathlib import Path

from actors.engines.source import Switches, look_up, methods

SWITCH = re.compile(r"set_(dflash|dspark|eagle3)_layers_to_capture")


def switches_of(architecture: str) -> Switches:
    """Return the algorithms that SGLang's class has a switch for."""
    return look_up("sglang", architecture, read_switches)


@cache
def classes(root: Path) -> dict[str, Path]:
    """Return the module of each class that is defined beside an entry class."""
    found: dict[str, Path] = {}
    for file in sorted((root / "sglang/srt/models").glob("*.py")):
        source = file.read_text(encoding="utf-8")
        for name in re.findall(r"^class (\w+)", source, re.MULTILINE) if "EntryClass" in source else ():
            found.setdefault(name, file.with_suffix(""))
    return found


def read_switches(root: Path, architecture: str) -> Switches:
    if architecture not in classes(root):
        return None
    names = methods(root, classes(root)[architecture], architecture)
    if "__getattr__" in names:  # it hands unknown names on to a model inside it
        return None
    return {match[1].upper() for match in map(SWITCH.fullmatch, names) if match}
