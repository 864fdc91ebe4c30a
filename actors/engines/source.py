"""Read an engine's classes from its source, since importing its models takes a minute and a GPU."""

import ast
import importlib.util
import json
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

# Of a class: the switches by which its layers are tapped. None where the engine has no such class, or does not say.
Switches = set[str] | None


def source_root(package: str) -> Path | None:
    found = importlib.util.find_spec(package)
    return Path(found.origin).parents[1] if found and found.origin else None


def look_up(engine: str, architecture: str, read: Callable[[Path, str], Switches]) -> Switches:
    """Where the engine is not installed, take what `benchmarks.list_switches` read in the version that we test."""
    if root := source_root(engine):
        return read(root, architecture)
    listed = json.loads((Path(__file__).with_name(engine) / "switches.json").read_text())
    return next((set(names.split()) for names, classes in listed.items() if architecture in classes.split()), None)


def methods(root: Path, module: Path, name: str) -> set[str]:
    """Return the methods of the class `name` as `module` sees it, with the inherited ones."""
    file = module / "__init__.py" if module.is_dir() else module.with_suffix(".py")
    for node in statements(file):
        if isinstance(node, ast.ClassDef) and node.name == name:
            own = {member.name for member in node.body if isinstance(member, ast.FunctionDef)}
            bases = [base.id for base in node.bases if isinstance(base, ast.Name)]
            return own.union(*(methods(root, module, base) for base in bases))
        if isinstance(node, ast.ImportFrom) and node.module:
            for imported in node.names:
                if (imported.asname or imported.name) == name:
                    start = file.parents[node.level - 1] if node.level else root
                    return methods(root, start / node.module.replace(".", "/"), imported.name)
    return set()


@cache
def statements(file: Path) -> list[ast.stmt]:
    return list(_last_branches(ast.parse(file.read_bytes()).body)) if file.is_file() else []


def _last_branches(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Where a module chooses by the platform, CUDA comes last."""
    for node in body:
        yield from _last_branches(node.orelse) if isinstance(node, ast.If) else [node]
