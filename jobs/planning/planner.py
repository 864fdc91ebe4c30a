"""Choose the settings that fit, and of those the fastest."""

from collections.abc import Iterator
from dataclasses import replace

from actors.engines.registry import ENGINES
from jobs.inputs.gguf import gguf_server
from jobs.planning import choices
from jobs.planning.budget import within_budget
from jobs.planning.choices import Choices
from jobs.planning.estimate import Estimate
from jobs.planning.lengths import answer_limits, sample_lengths
from jobs.planning.pricing import Plan, Pricer
from jobs.training.checks import check_job
from pipeline.data.chat.answering import SHORTEST_ANSWER
from pipeline.errors import require

SEVERAL_REQUESTS = 8  # that an engine should run at once with the drafter
OUTLIERS = 0.01  # the share of the prompts that may be left out or cut short for the sake of the others
WORTH_LEAVING_OUT = 0.8  # if that brings the hours down to this share


def choose(pricer: Pricer) -> Plan:
    """Return the best plan that fits, or else the one that comes nearest."""
    plan = _longest_that_fits(pricer)
    plan = within_budget(pricer, plan) if pricer.settings.plan.hours and plan.fits else pricer.paced(plan.chosen)
    if pricer.machine.gpus:
        plan = pricer.price(plan.chosen | choices.store(pricer.machine, plan.estimate.job))
    return plan


def make_plan(pricer: Pricer) -> Plan:
    """Choose, and refuse a job that fits but would be refused later."""
    plan = choose(pricer)
    require(
        plan.estimate.longest_answer >= SHORTEST_ANSWER,
        "An answer of one token gives a drafter nothing to predict. Raise regenerate.max_new_tokens.",
    )
    if plan.fits:
        check_job(plan.estimate.job, pricer.machine.nodes)
    return plan


def _longest_that_fits(pricer: Pricer) -> Plan:
    """Keep every prompt that there is memory for, unless a few outliers cost the drafter layers or the job hours."""
    common = _common_choices(pricer)
    lengths = sample_lengths(pricer, common)
    whole = pricer.price({**common, "data.max_length": lengths[0]}).estimate
    best = None
    for length in lengths:
        wanted = {**common, "data.max_length": length}
        shorter = pricer.price(wanted).estimate
        if best and (shorter.load.excess or (best.fits and _loses_many(shorter, whole))):
            break
        plan = _on_gpus(pricer, wanted) if pricer.machine.gpus else _on_a_cpu(pricer, wanted)
        if best is None or not best.fits or (plan.fits and _is_much_better(plan, best)):
            best = plan
    assert best is not None
    return best


def _loses_many(shorter: Estimate, whole: Estimate) -> bool:
    ours, anyway = (estimate.load.too_long + estimate.cut_short for estimate in (shorter, whole))
    return ours - anyway > OUTLIERS * shorter.load.samples


def _is_much_better(plan: Plan, other: Plan) -> bool:
    ours, theirs = plan.estimate, other.estimate
    is_faster = ours.hours["total"] < WORTH_LEAVING_OUT * theirs.hours["total"]
    return is_faster or ours.drafter.parameters > theirs.drafter.parameters


def _common_choices(pricer: Pricer) -> Choices:
    """Return those that depend neither on the length of the samples nor on the layout."""
    recipe = choices.on_gpus() if pricer.machine.gpus else choices.on_a_cpu(pricer.target, pricer.machine)
    common = recipe | pricer.engine.chosen
    common |= answer_limits(pricer, common)
    return common | choices.batch(pricer.machine, pricer.price(common).estimate.load.turns.count)


def _on_a_cpu(pricer: Pricer, wanted: Choices) -> Plan:
    loads = None if gguf_server(pricer.settings) else [1, 8]  # llama.cpp on a CPU has one user
    wanted = wanted | {"regenerate.batch_size": 64, "decode.concurrency": loads}
    wanted |= choices.window_on_a_cpu(pricer.price(wanted).estimate.job.identity.data.longest)
    return pricer.price(_with_batches_that_fit(pricer, wanted))


def _with_batches_that_fit(pricer: Pricer, wanted: Choices) -> Choices:
    """A serving engine runs as many requests as it has room for. Our own decoder runs all that it is given."""
    for batches in choices.decoding_batches(pricer.price(wanted).settings):
        estimate = pricer.price(wanted | batches).estimate
        if estimate.memory.engine_fits or (pricer.machine.gpus and ENGINES[estimate.settings.target.engine].is_server):
            break
    return wanted | batches


def _on_gpus(pricer: Pricer, wanted: Choices) -> Plan:
    wanted = wanted | next(choices.trainer_sizes())
    for ways in _engine_sizes(pricer, wanted):
        spread = _with_batches_that_fit(pricer, {**wanted, "target.tensor_parallel": ways})
        for size in choices.trainer_sizes():
            plans = list(_each_split(pricer, spread | size))
            if fitting := [plan for plan in plans if plan.fits]:
                return _with_loads_that_run(pricer, min(fitting, key=lambda plan: plan.estimate.hours["train"]))
    return plans[0]


def _engine_sizes(pricer: Pricer, wanted: Choices) -> list[int]:
    """Return the fewest GPUs that serve several requests, and the fewest that serve one. Or else the most there are."""
    job = pricer.price(wanted).estimate.job
    chosen = job.settings.target
    engine = ENGINES[chosen.engine]
    if job.settings.cluster.share_gpu or not (pricer.is_open("target.tensor_parallel") and engine.is_server):
        return [chosen.tensor_parallel]
    sizes = choices.engine_sizes(pricer.machine)
    even = [ways for ways in sizes if not engine.uneven_split(job.target, job.identity.drafter, ways, chosen.options)]
    memory = {ways: pricer.price({**wanted, "target.tensor_parallel": ways}).estimate.memory for ways in even}
    fitting = [ways for ways in even if memory[ways].engine_fits]
    roomy = [ways for ways in fitting if memory[ways].most_served >= SEVERAL_REQUESTS]
    return list(dict.fromkeys(roomy[:1] + fitting[:1])) or even[-1:]


def _with_loads_that_run(pricer: Pricer, plan: Plan) -> Plan:
    most = plan.estimate.memory.most_served
    loads = sorted({min(load, most) for load in plan.settings.decode.concurrency or ()})
    return pricer.price({**plan.chosen, "decode.concurrency": loads or None})


def _each_split(pricer: Pricer, wanted: Choices) -> Iterator[Plan]:
    cluster = pricer.settings.cluster
    capturers = cluster.capturers if "cluster.capturers" in pricer.given else None
    trainers = cluster.trainers if "cluster.trainers" in pricer.given else None
    gpus = 1 if cluster.share_gpu else max(1, pricer.machine.gpus - cluster.evaluator_gpus)
    shared_out = replace(pricer.machine, gpus=gpus)
    for split in choices.splits(shared_out, wanted["target.tensor_parallel"], capturers, trainers):
        yield pricer.price(wanted | split)
