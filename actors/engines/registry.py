"""Find the engines. A new one is a folder here whose description.py has an `ENGINE`; nothing has to list it."""

import pkgutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from actors.engines.budget import Demand
from actors.engines.description import Description

if TYPE_CHECKING:
    from pipeline.serving.pair import Pair, ServingBudget

_folders = sorted(file.parent.name for file in Path(__file__).parent.glob("*/description.py"))
_all: list[Description] = [pkgutil.resolve_name(f"actors.engines.{name}.description:ENGINE") for name in _folders]
_all.sort(key=lambda engine: engine.order)
ENGINES = {engine.name: engine for engine in _all if engine.runner}  # the choices of `target.engine`
SERVERS = {engine.name: engine for engine in _all if engine.is_server}  # the choices of `plan.serve_with`


def refusals(pair: "Pair") -> dict[str, str]:
    return {one.title: reason for one in SERVERS.values() if (reason := one.refusal(pair))}


def serve_commands(pair: "Pair", draft: Path | str) -> dict[str, str]:
    """An engine is offered only where it computes what was trained."""
    return {one.title: one.launch(pair, str(draft)).command for one in SERVERS.values() if not one.refusal(pair)}


def serving_budget(demand: Demand, engine: str, card: str) -> "ServingBudget":
    """The demand's options are for `engine` alone."""
    from pipeline.serving.pair import ServingBudget

    arguments = {}
    for server in SERVERS.values():
        own = demand if server.name == engine else replace(demand, options={})
        budget = server.budget(own)
        if budget.arguments and budget.holds(own):
            arguments[server.name] = budget.arguments
    return ServingBudget(card, round(demand.card_bytes / 1e9, 1), demand.ways, arguments)


def sizing(pair: "Pair") -> str:
    """Say which card the commands are for, if they are for one."""
    if pair.budget is None:
        return ""
    sized = [one.title for one in SERVERS.values() if one.name in pair.budget.arguments and not one.refusal(pair)]
    card = f"{pair.budget.card} with {pair.budget.card_gb:g} GB"
    text = f"The memory and the running requests of {' and '.join(sized)} are set for this card: {card}."
    return f"{text} For another, `blockdraft plan` gives the command." if sized else ""


def remarks(pair: "Pair") -> dict[str, str]:
    return {one.title: one.remark(pair) for one in SERVERS.values()}
