"""Find the engines. A new one is a folder here whose description.py has an `ENGINE`; nothing has to list it."""

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING

from actors.engines.description import Description

if TYPE_CHECKING:
    from pipeline.serving.pair import Pair

_folders = sorted(file.parent.name for file in Path(__file__).parent.glob("*/description.py"))
_all: list[Description] = [pkgutil.resolve_name(f"actors.engines.{name}.description:ENGINE") for name in _folders]
_all.sort(key=lambda engine: engine.order)
ENGINES = {engine.name: engine for engine in _all if engine.runner}  # the choices of `target.engine`
SERVERS = {engine.name: engine for engine in _all if engine.is_server}  # the choices of `plan.serve_with`


def planned_engine(serve_with: str, keeps_tokens: bool) -> str:
    """Choose what runs the target on GPUs: the engine that will serve, or else the first that can measure for it."""
    able = [one for one in (SERVERS[serve_with], *SERVERS.values()) if one.runner]
    return next(one.name for one in able if one.reads_smaller_vocabulary or not keeps_tokens)


def refusals(pair: "Pair") -> dict[str, str]:
    return {one.title: reason for one in SERVERS.values() if (reason := one.refusal(pair))}


def serve_commands(pair: "Pair", draft: Path | str) -> dict[str, str]:
    """An engine is offered only where it computes what was trained."""
    return {one.title: one.launch(pair, str(draft)).command for one in SERVERS.values() if not one.refusal(pair)}


def remarks(pair: "Pair") -> dict[str, str]:
    return {one.title: one.remark(pair) for one in SERVERS.values()}
