"""The settings that a plan tries, from the most preferred on, by their keys."""

import math
from collections.abc import Iterator
from typing import Any

from jobs.planning.machine import Machine
from jobs.planning.workload import Workload
from pipeline.target.spec import TargetSpec

Choices = dict[str, Any]
# For each engine, the best drafter that it serves. vLLM's needs no plugin.
DRAFTERS = {"sglang": "dfly", "vllm": "dflash2", "llamacpp": "dspark"}
EPOCHS = 6
FEWEST_STEPS = 8000  # the batch shrinks, from the published 512, until a run has this many
SCORES = 6  # in a run
# Ever smaller needs of a trainer's memory. The first is the published recipe.
TRAINER_SIZES: tuple[Choices, ...] = (
    {"drafter.layers": 5, "train.row_tokens": 8192, "train.row_blocks": 1024, "train.anchors": 512},
    {"train.row_tokens": 4096, "train.row_blocks": 512},
    {"train.activation_checkpointing": True},
    {"drafter.layers": 4},
    {"drafter.layers": 3},
)
STORE_MARGIN = 1.5  # Ray spills past 80% of its store, and frees a capture a moment after its release


def drafter_for(serve_with: str, target: TargetSpec, keeps_tokens: bool) -> Choices:
    chosen = {"drafter.kind": "dspark" if keeps_tokens else DRAFTERS[serve_with]}
    if serve_with == "llamacpp" and target.rope_parameters["rope_type"] == "llama3":  # which its converter drops
        chosen["drafter.rope_parameters.rope_type"] = "default"
    return chosen


def on_a_cpu(target: TargetSpec) -> Choices:
    """Follow the demo, which is tuned for a few hundred samples."""
    return {
        "cluster.device": "cpu",
        "cluster.window": 1,  # the target and the trainer take turns, each with every core
        "drafter.layers": 2,
        "drafter.proposals": 3,
        "drafter.intermediate_size": min(256, target.hidden_size),
        "train.epochs": EPOCHS,
        "train.anchors": 20,
        "train.learning_rate": 2e-3,
        "cache.budget_gb": 10,
        "decode.max_new_tokens": 96,
        "decode.concurrency": [1, 8],
        "decode.timed_prompts": 0,
        "regenerate.batch_size": 64,
    }


def on_gpus(workload: Workload, machine: Machine, serve_with: str, keeps_tokens: bool) -> Choices:
    """Return what depends neither on the layout nor on a trainer's memory."""
    batch_size = 2 ** round(math.log2(max(1, EPOCHS * workload.samples / FEWEST_STEPS)))
    return {
        "target.engine": "vllm" if serve_with == "vllm" or keeps_tokens else "sglang",  # which alone can measure that
        "cluster.device": "cuda",
        "drafter.proposals": 7,
        "data.max_length": 4096,
        "train.epochs": EPOCHS,
        "train.batch_size": min(max(512, 8 * machine.gpus), max(batch_size, 8 * machine.gpus)),
        "train.learning_rate": 6e-4,
        "train.compile": True,
        "eval.prompts": 64,
        "decode.max_new_tokens": 512,
        "decode.concurrency": [1, 8, 32],
        "decode.timed_prompts": 0,
        "regenerate.max_new_tokens": 3072,
        "regenerate.batch_size": 256,
    }


def trainer_sizes() -> Iterator[Choices]:
    size: Choices = {}
    for change in TRAINER_SIZES:
        size = {**size, **change}
        yield size


def engine_sizes(target: TargetSpec, machine: Machine) -> list[int]:
    """Return the numbers of GPUs that an engine can be spread over."""
    powers = [2**power for power in range(machine.gpus_a_node.bit_length())]
    return [ways for ways in powers if target.num_attention_heads % ways == 0]


def splits(machine: Machine, ways: int, capturers: int | None, trainers: int | None) -> Iterator[Choices]:
    """Yield the ways to give every GPU a role. A count that the user has set stays."""
    if machine.gpus == 1 and ways == 1:
        yield {"cluster.capturers": 1, "cluster.trainers": 1, "cluster.share_gpu": True}
        return
    most = max(1, (machine.gpus - (trainers or 1)) // ways)
    counts = [most] if trainers else range(1, most + 1)
    for count in [capturers] if capturers else counts:
        rest = max(1, machine.gpus - count * ways)
        yield {"cluster.capturers": count, "cluster.trainers": trainers or rest, "cluster.share_gpu": False}


def store(machine: Machine, actors: int, micro_batch_bytes: float) -> Choices:
    """Give each actor two micro-batches in flight, as far as the object store allows."""
    nodes = math.ceil(machine.gpus / machine.gpus_a_node)
    window = 2 * actors
    if machine.store_bytes is not None:
        window = max(1, min(window, int(machine.store_bytes / STORE_MARGIN / micro_batch_bytes)))
    on_a_node = min(window, math.ceil(2 * window / nodes))
    return {"cluster.window": window, "cluster.store_gb": math.ceil(STORE_MARGIN * on_a_node * micro_batch_bytes / 1e9)}


def pace(steps: int, hours: float) -> Choices:
    """Score the run often enough to draw a curve, and lose at most half an hour to a fault."""
    every = max(1, math.ceil(steps / SCORES))
    return {"eval.every": every, "train.checkpoint_every": max(1, min(every, int(steps / (2 * hours))))}
