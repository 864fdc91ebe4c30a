"""Ask SGLang how it can tap a target. Its source is read, since importing its models takes a minute and a GPU."""

import ast
import importlib.util
import re
from pathlib import Path

SWITCH = re.compile(r"set_(dflash|dspark|eagle3)_layers_to_capture")


def _source_root() -> Path | None:
    found = importlib.util.find_spec("sglang")
    return Path(found.origin).parents[1] if found and found.origin else None


def switches_of(architecture: str) -> set[str] | None:
    """Return the algorithms that SGLang's class has a switch for, or None if its source does not say."""
    root = _source_root()
    if root is None:
        return None
    definition = re.compile(rf"^class {re.escape(architecture)}\b", re.MULTILINE)
    for file in sorted((root / "sglang/srt/models").glob("*.py")):
        source = file.read_text(encoding="utf-8")
        if definition.search(source) and "EntryClass" in source:
            methods = _methods(root, file, architecture)
            if "__getattr__" in methods:  # it hands unknown names on to a model inside it
                return None
            return {match[1].upper() for match in map(SWITCH.fullmatch, methods) if match}
    return None


def _methods(root: Path, file: Path, name: str) -> set[str]:
    """Return the methods of the class `name` as `file` sees it, with the inherited ones."""
    for node in ast.parse(file.read_bytes()).body if file.is_file() else []:
        if isinstance(node, ast.ClassDef) and node.name == name:
            methods = {member.name for member in node.body if isinstance(member, ast.FunctionDef)}
            bases = [base.id for base in node.bases if isinstance(base, ast.Name)]
            return methods.union(*(_methods(root, file, base) for base in bases))
        if isinstance(node, ast.ImportFrom) and node.module:
            for imported in node.names:
                if (imported.asname or imported.name) == name:
                    start = file.parents[node.level - 1] if node.level else root
                    return _methods(root, start / f"{node.module.replace('.', '/')}.py", imported.name)
    return set()
