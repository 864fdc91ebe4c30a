"""Share `plan.hours` between answering and training."""

import math
from bisect import bisect_right
from collections.abc import Callable

from jobs.planning import choices
from jobs.planning.choices import Choices
from jobs.planning.pricing import Plan, Pricer

FEWEST_PROMPTS = 40  # of each source, so that two are held out
MOST_EPOCHS = 30  # after which a drafter has long learnt its answers by heart
MEASURING_SHARE = 0.25
# What a plan derives from the hours, and a build revises by the clock.
TIMED_KEYS = ("data.limit", "data.max_skipped", "train.steps", "eval.every", "train.checkpoint_every")


def within_budget(pricer: Pricer, plan: Plan) -> Plan:
    """Answer as many prompts as there is time to train on for the recipe's epochs. What is left goes to more steps."""
    hours = pricer.settings.plan.hours
    assert hours is not None
    wanted = plan.chosen
    for saving in _briefer_timings(plan):
        if pricer.price(wanted).estimate.hours["evaluate"] > MEASURING_SHARE * hours:
            wanted = wanted | saving

    def up_to(limit: int) -> Choices:
        limited = {**wanted, "data.limit": limit if limit < pricer.workload.records else None}
        load = pricer.price(limited).estimate.load
        if load.excess:  # in the first records alone, as the whole has passed
            limited["data.max_skipped"] = 1.0
        return limited | choices.batch(pricer.machine, load.turns.count)

    if pricer.is_open("data.limit"):
        train = pricer.price(up_to(FEWEST_PROMPTS)).settings.train
        fewest = max(FEWEST_PROMPTS, (train.steps or 0) * train.batch_size // MOST_EPOCHS)  # for the user's steps
        limits = range(min(fewest, pricer.workload.records), pricer.workload.records + 1)
        wanted = up_to(_most(limits, lambda limit: pricer.paced(up_to(limit)).estimate.hours["total"], hours))
    return with_steps_for(pricer, wanted, hours, ("regenerate", "train", "evaluate"))


def _briefer_timings(plan: Plan) -> list[Choices]:
    """A server starts again for most turns, so fewer rounds save much. They also widen the intervals."""
    savings: list[Choices] = [{"decode.concurrency": [1]}] if plan.settings.decode.concurrency else []
    return savings + [{"decode.rounds": rounds} for rounds in (3, 2) if plan.estimate.timed_engine.is_server]


def with_steps_for(pricer: Pricer, wanted: Choices, hours: float, phases: tuple[str, ...]) -> Plan:
    """Choose as many steps as let these phases end within the hours, but for one pass over the data at least."""
    if not pricer.is_open("train.steps"):
        return pricer.paced(wanted)
    wanted = {key: value for key, value in wanted.items() if key != "train.epochs"}
    job = pricer.price(wanted).estimate.job
    epoch = job.identity.data.samples / job.settings.train.batch_size

    def cost(steps: int) -> float:
        return sum(map(pricer.paced({**wanted, "train.steps": steps}).estimate.hours.__getitem__, phases))

    steps = _most(range(math.ceil(epoch), math.ceil(MOST_EPOCHS * epoch) + 1), cost, hours)
    return pricer.paced({**wanted, "train.steps": steps})


def _most(amounts: range, cost: Callable[[int], float], budget: float) -> int:
    """Return the largest amount within the budget, or else the smallest."""
    return amounts[max(0, bisect_right(amounts, budget, key=cost) - 1)]
