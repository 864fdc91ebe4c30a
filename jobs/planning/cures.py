"""What would make a job fit. Each cure is planned before it is offered."""

import json
import math
from collections.abc import Iterator
from dataclasses import replace

from jobs.config.validation import with_values
from jobs.config.values import default_values, flatten, values_of
from jobs.planning.cards import CARDS
from jobs.planning.machine import Machine
from jobs.planning.planner import choose, make_plan
from jobs.planning.pricing import LAYOUT_KEYS, Plan, Pricer
from pipeline.errors import UserError

MOST_GPUS = 64  # that a cure may name
LARGER = 1.05  # a card with less than this times the memory is no cure
# The user's keys for which a cure may name other values.
SIZING_KEYS = (
    *(*LAYOUT_KEYS, "cluster.evaluator_gpus", "data.max_length", "train.row_tokens", "train.row_blocks"),
    *("train.anchors", "regenerate.batch_size", "decode.batch_size", "decode.concurrency", "regenerate.engines"),
)


def what_would_fit(pricer: Pricer, plan: Plan) -> list[str]:
    """Return overrides to add to the user's: for this machine, and for the fewest GPUs of each kind from its own up."""
    if plan.estimate.is_over_budget:
        return [f"plan.hours={math.ceil(100 * plan.estimate.hours['total']) / 100:g}"]
    if plan.estimate.engine.obstacle:
        return []
    here = _overrides(pricer)
    if plan.estimate.load.excess or pricer.settings.cluster.device == "cpu":  # which no GPU mends
        return [" ".join(here)] if here else []
    found = [here] if here else []
    for card, machines in _other_machines(pricer):
        for machine in machines:
            there = [] if _fits(pricer.on(machine)) else _overrides(pricer.on(machine))
            if there is not None and not (here and there):
                found.append([f"plan.gpus={machine.gpus}", *card, *there])
                break
    return [" ".join(overrides) for overrides in found]


def _other_machines(pricer: Pricer) -> Iterator[tuple[list[str], list[Machine]]]:
    """Yield the overrides that name a card, with ever more of it."""
    machine = pricer.machine
    counts = [2**power for power in range(MOST_GPUS.bit_length())]
    listed = sorted(CARDS.values(), key=lambda card: card.memory)
    if machine.gpus:
        named = [f"plan.gpu={machine.card.name}"] if machine.card == CARDS.get(machine.card.name) else []
        yield named, [Machine(machine.card, count) for count in counts]
    for card in (card for card in listed if not machine.gpus or card.memory > LARGER * machine.card.memory):
        unset = ["plan.gpu_gb=null"] if pricer.settings.plan.gpu_gb else []
        yield [f"plan.gpu={card.name}", *unset], [Machine(card, count) for count in counts]


def _fits(pricer: Pricer) -> bool:
    try:
        plan = make_plan(pricer)
    except UserError:
        return False
    return plan.fits and not plan.estimate.is_over_budget


def _overrides(pricer: Pricer) -> list[str] | None:
    """Return the values that a plan would choose in place of the user's, if it fits with those."""
    keys = [key for key in SIZING_KEYS if key in pricer.given]
    if not keys:
        return None
    defaults = dict(flatten(default_values()))
    freed = with_values(pricer.settings, {key: defaults[key] for key in keys})
    plan = choose(replace(pricer, settings=freed, given=pricer.given - set(keys)))
    theirs, ours = (dict(flatten(values_of(settings))) for settings in (pricer.settings, plan.settings))
    changes = {key: ours[key] for key in keys if ours[key] != theirs[key]}
    if not changes or not _fits(replace(pricer, settings=with_values(pricer.settings, changes))):
        return None
    return [f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in changes.items()]
