"""Choose the settings that fit, and of those the fastest."""

from collections.abc import Iterator
from dataclasses import replace

from actors.engines.registry import ENGINES, SERVERS, planned_engine
from jobs.planning import choices
from jobs.planning.budget import within_budget
from jobs.planning.choices import Choices
from jobs.planning.lengths import answer_limits, sample_lengths
from jobs.planning.pricing import Plan, Pricer
from jobs.training.checks import check_job
from pipeline.data.chat.answering import SHORTEST_ANSWER
from pipeline.errors import require
from pipeline.serving.pair import Pair

OUTLIERS = 0.01  # the share of the prompts that may be left out for the sake of the others
WORTH_LEAVING_OUT = 0.8  # if that brings the hours down to this share


def choose(pricer: Pricer) -> Plan:
    """Return the best plan that fits, or else the one that comes nearest."""
    plan = _longest_that_fits(pricer)
    plan = within_budget(pricer, plan) if pricer.settings.plan.hours and plan.fits else pricer.paced(plan.chosen)
    if pricer.machine.gpus:
        cluster = plan.settings.cluster
        actors = cluster.capturers + cluster.trainers
        plan = pricer.price(
            plan.chosen | choices.store(pricer.machine, actors, plan.estimate.memory.micro_batch_in_store)
        )
    return plan


def make_plan(pricer: Pricer) -> Plan:
    """Choose, and refuse a job that fits but would be refused later."""
    plan = choose(pricer)
    require(
        plan.estimate.longest_answer >= SHORTEST_ANSWER,
        "An answer of one token gives a drafter nothing to predict. Raise regenerate.max_new_tokens.",
    )
    drafter = plan.estimate.job.identity.drafter
    vocabulary = pricer.settings.export.draft_vocabulary
    if plan.fits:
        check_job(plan.estimate.job, pricer.machine.nodes)
    server = SERVERS[pricer.settings.plan.serve_with]
    reason = server.refusal(Pair.of_target(drafter, pricer.target, vocabulary))
    require(
        reason is None or "plan.serve_with" not in pricer.given,
        f"{server.title} would not serve this drafter. {reason} Change it, or plan.serve_with.",
    )
    return plan


def _longest_that_fits(pricer: Pricer) -> Plan:
    """Keep every prompt that there is memory for, unless a few outliers cost the drafter layers or the job hours."""
    common = _common_choices(pricer)
    best = None
    for length in sample_lengths(pricer, common):
        wanted = {**common, "data.max_length": length}
        load = pricer.price(wanted).estimate.load
        if best and (
            load.excess or (best.fits and load.too_long - best.estimate.load.too_long > OUTLIERS * load.samples)
        ):
            break
        plan = _on_gpus(pricer, wanted) if pricer.machine.gpus else _on_a_cpu(pricer, wanted)
        if best is None or not best.fits or (plan.fits and _is_much_better(plan, best)):
            best = plan
    assert best is not None
    return best


def _is_much_better(plan: Plan, other: Plan) -> bool:
    ours, theirs = plan.estimate, other.estimate
    is_faster = ours.hours["total"] < WORTH_LEAVING_OUT * theirs.hours["total"]
    return is_faster or ours.drafter.parameters > theirs.drafter.parameters


def _common_choices(pricer: Pricer) -> Choices:
    """Return those that depend neither on the length of the samples nor on the layout."""
    settings = pricer.settings
    server = SERVERS[settings.plan.serve_with]
    keeps_tokens = settings.export.draft_vocabulary is not None
    common = server.planned_drafter(pricer.target, keeps_tokens)
    if pricer.machine.gpus:
        common |= {"target.engine": planned_engine(server.name, keeps_tokens), **choices.on_gpus()}
    else:
        common |= choices.on_a_cpu(pricer.target, pricer.machine)
    common |= answer_limits(pricer, common)
    return common | choices.batch(pricer.machine, pricer.price(common).estimate.load.samples)


def _on_a_cpu(pricer: Pricer, wanted: Choices) -> Plan:
    for batches in choices.decoding_batches(pricer.settings.decode):
        plan = pricer.price(wanted | batches)
        if plan.fits:
            break
    return plan


def _on_gpus(pricer: Pricer, wanted: Choices) -> Plan:
    wanted = {**wanted, "target.tensor_parallel": _fewest_ways(pricer, wanted)}
    for size in choices.trainer_sizes():
        plans = list(_each_split(pricer, wanted | size))
        if fitting := [plan for plan in plans if plan.fits]:
            return min(fitting, key=lambda plan: plan.estimate.hours["train"])
    return plans[0]


def _fewest_ways(pricer: Pricer, wanted: Choices) -> int:
    """Return the fewest GPUs that hold an engine, or else the most that one can have."""
    for ways in choices.engine_sizes(pricer.target, pricer.machine):
        estimate = pricer.price({**wanted, "target.tensor_parallel": ways}).estimate
        if estimate.memory.engine_fits or not ENGINES[estimate.settings.target.engine].is_server:
            break
    return estimate.settings.target.tensor_parallel


def _each_split(pricer: Pricer, wanted: Choices) -> Iterator[Plan]:
    cluster = pricer.settings.cluster
    capturers = cluster.capturers if "cluster.capturers" in pricer.given else None
    trainers = cluster.trainers if "cluster.trainers" in pricer.given else None
    gpus = 1 if cluster.share_gpu else max(1, pricer.machine.gpus - cluster.evaluator_gpus)
    shared_out = replace(pricer.machine, gpus=gpus)
    for split in choices.splits(shared_out, wanted["target.tensor_parallel"], capturers, trainers):
        yield pricer.price(wanted | split)
