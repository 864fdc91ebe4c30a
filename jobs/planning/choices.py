"""The settings that a plan tries, from the most preferred on, by their keys."""

import math
from collections.abc import Iterator
from typing import Any

from jobs.config.schema import Settings
from jobs.config.values import flatten, shipped
from jobs.planning.machine import Machine
from jobs.resolving.job import Job
from pipeline.target.spec import TargetSpec

Choices = dict[str, Any]
FEWEST_STEPS = 8000  # the batch shrinks, from the published one, until a run has this many
MOST_SPLITS = 128  # that are tried
SCORES = 6  # in a run
DEMO_WIDTH = 576  # the hidden size of the demo's target. A wider one needs a lower learning rate
LONG_SAMPLE = 1024  # tokens
CPU_WINDOW = 256
STORE_MARGIN = 1.5  # Ray spills past 80% of its store, and frees a capture a moment after its release


def _of_recipe(name: str, *keys: str) -> Choices:
    values = dict(flatten(shipped(f"experiment/{name}")))
    return {key: values[key] for key in keys}


def on_a_cpu(target: TargetSpec, machine: Machine) -> Choices:
    """Follow the demo, which is tuned for a few hundred samples."""
    demo = _of_recipe(
        "demo",
        *("drafter.layers", "drafter.proposals", "drafter.intermediate_size", "cluster.window"),
        *("train.epochs", "train.anchors", "train.learning_rate", "train.quick_start", "decode.max_new_tokens"),
    )
    return {
        **demo,
        "cluster.device": "cpu",
        "cluster.dtype": machine.dtype,
        "drafter.intermediate_size": min(demo["drafter.intermediate_size"], target.hidden_size),
        "train.learning_rate": round(demo["train.learning_rate"] * min(1, DEMO_WIDTH / target.hidden_size), 6),
        "cache.budget_gb": 10,
    }


def window_on_a_cpu(longest_sample: int) -> Choices:
    """After long prompts, a small drafter does better with a window, and trains faster."""
    return {"drafter.sliding_window": CPU_WINDOW} if longest_sample > LONG_SAMPLE else {}


def decoding_batches(settings: Settings) -> Iterator[Choices]:
    """Yield ever fewer requests at once, from those of these settings on."""
    decode = settings.decode
    answering = settings.regenerate.batch_size or decode.batch_size
    for power in reversed(range(max(answering, decode.most_requests).bit_length() + 1)):
        yield {
            "regenerate.batch_size": min(2**power, answering),
            "decode.batch_size": min(2**power, decode.batch_size),
            "decode.concurrency": sorted({min(2**power, load) for load in decode.concurrency or ()}) or None,
        }


def on_gpus() -> Choices:
    """Follow the published recipe, in what depends on neither the data, the layout nor a trainer's memory."""
    published = _of_recipe(
        "shared/published",
        *("drafter.proposals", "train.epochs", "train.learning_rate"),
        *("train.compile", "decode.max_new_tokens", "regenerate.batch_size"),
    )
    return {
        **published,
        "cluster.device": "cuda",
        "eval.prompts": 64,
        "decode.concurrency": [1, 8, 32],
        "regenerate.max_new_tokens": 3072,
    }


def batch(machine: Machine, samples: int) -> Choices:
    if machine.gpus == 0:
        return {}
    published = _of_recipe("shared/published", "train.epochs", "train.batch_size")
    size = 2 ** round(math.log2(max(1, published["train.epochs"] * samples / FEWEST_STEPS)))
    return {"train.batch_size": max(8 * machine.gpus, min(published["train.batch_size"], size))}


def trainer_sizes() -> Iterator[Choices]:
    """Yield ever smaller needs of a trainer's memory, from the published recipe's on."""
    size = _of_recipe("shared/published", "drafter.layers", "train.row_tokens", "train.row_blocks", "train.anchors")
    halved = {key: size[key] // 2 for key in ("train.row_tokens", "train.row_blocks")}
    shallower = ({"drafter.layers": size["drafter.layers"] - fewer} for fewer in (1, 2))
    for change in ({}, halved, {"train.activation_checkpointing": True}, *shallower):
        size = {**size, **change}
        yield size


def engine_sizes(machine: Machine) -> list[int]:
    """Return the numbers of GPUs that an engine can be spread over, and leave one for a trainer."""
    return [2**power for power in range(max(1, min(machine.gpus_a_node, machine.gpus - 1)).bit_length())]


def splits(machine: Machine, ways: int, capturers: int | None, trainers: int | None) -> Iterator[Choices]:
    """Yield the ways to give every GPU a role. A count that the user has set stays."""
    if machine.gpus == 1 and ways == 1:
        yield {"cluster.capturers": 1, "cluster.trainers": 1, "cluster.share_gpu": True}
        return
    most = max(1, (machine.gpus - (trainers or 1)) // ways)
    counts = [most] if trainers else range(1, most + 1, math.ceil(most / MOST_SPLITS))
    for count in [capturers] if capturers else counts:
        rest = max(1, machine.gpus - count * ways)
        yield {"cluster.capturers": count, "cluster.trainers": trainers or rest, "cluster.share_gpu": False}


def store(machine: Machine, job: Job) -> Choices:
    """Give each actor two usual micro-batches in flight, as far as the object store allows beside an outlier."""
    nodes = math.ceil(machine.gpus / machine.gpus_a_node)
    window = 2 * (job.layout.capturers.count + job.layout.trainers.count)
    usual, extra = job.usual_rows * job.token_bytes, job.extra_rows * job.token_bytes
    if machine.store_bytes is not None:
        window = max(1, min(window, int((machine.store_bytes / STORE_MARGIN - extra) / usual)))
    on_a_node = min(window, math.ceil(2 * window / nodes))
    least = STORE_MARGIN * (on_a_node * usual + extra)
    wanted = math.ceil((least + STORE_MARGIN * job.lot_rows * job.token_bytes * (window > 1)) / 1e9)
    if machine.store_bytes is not None:  # the next lot gets what is left
        wanted = min(wanted, int(machine.store_bytes / 1e9))
    return {"cluster.window": window, "cluster.store_gb": max(math.ceil(least / 1e9), wanted)}


def pace(steps: int) -> Choices:
    """Score the run often enough to draw a curve. Between two scores, the run saves by the clock."""
    every = max(1, math.ceil(steps / SCORES))
    return {"eval.every": every, "train.checkpoint_every": every}
