"""Find the engines. A new one is a folder here whose description.py has an `ENGINE`; nothing has to list it."""

import pkgutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actors.engines.budget import Demand
from actors.engines.description import Description

if TYPE_CHECKING:
    from pipeline.serving.pair import Pair, ServingBudget

_folders = sorted(file.parent.name for file in Path(__file__).parent.glob("*/description.py"))
_all: list[Description] = [pkgutil.resolve_name(f"actors.engines.{name}.description:ENGINE") for name in _folders]
_all.sort(key=lambda engine: engine.order)
ENGINES = {engine.name: engine for engine in _all if engine.runner}  # the choices of `target.engine`
SERVERS = {engine.name: engine for engine in _all if engine.is_server}  # the choices of `plan.serve_with`
GGUF_SERVER = SERVERS["llamacpp"]  # which measures a drafter, and leaves the target's other work to another
FEWEST_RUNNING = 48  # requests, for a server whose memory we do not share out
ADDRESS_OPTIONS = ("host", "port", "uds", "nccl_port")  # which belong to one start on one machine


def refusals(pair: "Pair") -> dict[str, str]:
    return {one.title: reason for one in SERVERS.values() if (reason := one.refusal(pair))}


def serve_commands(pair: "Pair", draft: Path | str) -> dict[str, str]:
    """An engine is offered only where it computes what was trained."""
    return {one.title: one.launch(pair, str(draft)).command for one in SERVERS.values() if not one.refusal(pair)}


def serving_budget(
    engine: str, options: dict[str, Any], *, dtype: str, requests: int, ways: int, gpu: tuple[str, Demand] | None
) -> "ServingBudget":
    """The user's options are for `engine` alone. `gpu` is a card's name with what is asked of it, or None on a CPU."""
    from pipeline.masking import without_secrets
    from pipeline.serving.pair import ServingBudget

    masked = without_secrets(options)
    shown = {name: value for name, value in options.items() if masked[name] == value and name not in ADDRESS_OPTIONS}
    arguments, sized = {}, []
    for server in SERVERS.values():
        own = server.base_arguments("cuda" if gpu else "cpu", dtype, max(requests, FEWEST_RUNNING))
        if gpu:
            demand = replace(gpu[1], options=options if server.name == engine else {})
            budget = server.budget(demand)
            if budget.arguments and budget.holds(demand):
                own |= budget.arguments
                sized.append(server.name)
        arguments[server.name] = own | shown if server.name == engine else own
    card, card_gb = (gpu[0], round(gpu[1].card_bytes / 1e9, 1)) if gpu else (None, None)
    return ServingBudget(card, card_gb, ways, arguments, sized)


def sizing(pair: "Pair") -> str:
    """Say which card the commands are for, if they are for one."""
    if pair.budget is None:
        return ""
    if pair.budget.card is None:
        return "These commands are for a CPU, as the run was. For a GPU, `blockdraft plan` gives the command."
    sized = [one.title for one in SERVERS.values() if one.name in pair.budget.sized and not one.refusal(pair)]
    card = f"{pair.budget.card} with {pair.budget.card_gb:g} GB"
    text = f"The memory and the running requests of {' and '.join(sized)} are set for this card: {card}."
    return f"{text} For another, `blockdraft plan` gives the command." if sized else ""
