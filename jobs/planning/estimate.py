"""The disk and the hours of a job that is resolved, and what stands in its way."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from actors.engines.description import Description
from actors.engines.registry import ENGINES
from jobs.config.schema import LOOKUP, Settings
from jobs.evaluation.arms import engine_to_time, proposals_to_try
from jobs.evaluation.schedule import rounds_of
from jobs.inputs.gguf import gguf_server
from jobs.inputs.target import SPARE_POSITIONS
from jobs.planning.drafter import DrafterSize
from jobs.planning.engine_choice import EngineChoice
from jobs.planning.machine import Machine
from jobs.planning.memory import Footprint
from jobs.planning.workload import USUAL_ANSWER, Load, Workload
from jobs.reporting.console import counted
from jobs.resolving.job import Job
from pipeline.serving.pair import Pair
from pipeline.target.size import TargetSize
from pipeline.target.spec import TargetSpec
from pipeline.training.frequent_head import WHOLE_HEAD_SHARE

# Shares of a GPU's published figures.
PREFILL_SHARE = 0.45
TRAINING_SHARE = 0.45
BANDWIDTH_SHARE = 0.6
EXPERTS_SLOWDOWN = 2
PARALLEL_LOSS = 0.9  # each time an engine's GPUs double
OWN_DECODER_SLOWDOWN = 4
GPU_START_SECONDS = 180
DRIVER_SECONDS = 0.0087  # for each micro-batch, as docs/performance.md has it
READING_SECONDS = 0.003  # in which the driver counts, joins and tokenises a record
OVER_BUDGET = 1.5
ACCEPTED_LENGTH = 1.5  # for the time of the evaluation only
# Fitted to whole jobs on a CPU, as shares of the rate of one large product.
CPU_TARGET_SHARE = 0.7
CPU_TRAINING_SHARE = 0.3
CPU_CORE_GAIN = 0.8  # the power of the cores by which the speed grows
CPU_DECODING_SLOWDOWN = 1.5
CPU_LAYER_FLOPS = 3e8  # what a core computes in the time that Python spends on a layer in a pass
CPU_START_FLOPS = 1.2e12  # what a core computes in the time that a phase takes to start


def longest_answer(settings: Settings) -> int:
    return settings.regenerate.max_new_tokens or settings.decode.max_new_tokens


@dataclass(frozen=True)
class Estimate:
    job: Job
    size: TargetSize
    machine: Machine
    load: Load
    workload: Workload
    engine: EngineChoice
    measured_tokens: int  # of the longest prompt of eval.path, if that was read

    @property
    def settings(self) -> Settings:
        return self.job.settings

    @property
    def target(self) -> TargetSpec:
        return self.job.target

    @cached_property
    def drafter(self) -> DrafterSize:
        return DrafterSize(self.job.identity.drafter)

    @property
    def longest_answer(self) -> int:
        return longest_answer(self.settings)

    @cached_property
    def answer_tokens(self) -> float:
        kept = self.load.kept
        return kept.share * kept.tokens + (1 - kept.share) * self._usual_answer(self.longest_answer)

    def _usual_answer(self, limit: int) -> float:
        if self.workload.answer_tokens:
            return min(self.workload.answer_tokens, limit)
        return min(USUAL_ANSWER, 0.9 * limit)

    @cached_property
    def cut_short(self) -> int:
        return self.workload.cut_short(self.settings.data, self.job.identity.data.longest, self.answer_tokens)

    @cached_property
    def sample_tokens(self) -> float:
        return min(self.job.identity.data.longest, self.load.prompt_tokens + self.load.answers * self.answer_tokens)

    @cached_property
    def _written_tokens(self) -> float:
        """Those of a sample that the target writes."""
        return max(1, self.sample_tokens - self.load.prompt_tokens)

    @cached_property
    def _reply_tokens(self) -> float:
        """Those of one reply with all that comes before it."""
        turns = self.load.turns
        return min(self.sample_tokens, turns.prompt_tokens + (turns.earlier_answers + 1) * self.answer_tokens)

    def _kept(self, tokens: float, answer: float) -> float:
        reach = self.job.identity.drafter.reach
        return tokens if reach is None else min(tokens, reach + answer)

    @cached_property
    def _computed_tokens(self) -> float:
        """What the target computes for a reply: its share of its chat, if that is computed once."""
        if not self.workload.keeps_history:
            return self._reply_tokens
        return (self.sample_tokens - self.load.kept.repeated_tokens) / self.load.answers

    @cached_property
    def _epoch_bytes(self) -> float:
        """Of all the states that are kept."""
        return self._samples * self._kept(self._computed_tokens, self.answer_tokens) * self.job.token_bytes

    @cached_property
    def memory(self) -> Footprint:
        return Footprint(self.job, self.size, self.machine, self.sample_tokens, self.measured_tokens)

    @cached_property
    def obstacle(self) -> str | None:
        """Why the job does not fit, if it does not. `is_over_budget` is another matter."""
        return self.engine.obstacle or self._lost_data() or self._lacking_gpus() or self.memory.obstacle

    @property
    def is_over_budget(self) -> bool:
        budget = self.settings.plan.hours
        return self.obstacle is None and budget is not None and self.hours["total"] > OVER_BUDGET * budget

    @property
    def length_limit(self) -> str:
        """What keeps samples from being longer."""
        if self.job.identity.data.longest < self.target.max_position_embeddings - SPARE_POSITIONS:
            return f"data.max_length={self.settings.data.max_length}"
        return f"the target's {self.target.max_position_embeddings:,} positions"

    def _lost_data(self) -> str | None:
        if self.load.excess is None:
            return None
        allowed = self.settings.data.max_skipped
        cure = (
            f" Shorten them, or raise data.max_skipped from {allowed:g} to do without them."
            if self.load.samples
            else ""
        )
        return f"{self.load.excess} That limit comes from {self.length_limit}.{cure}"

    def _lacking_gpus(self) -> str | None:
        layout = self.job.layout
        machine = self.machine
        ways = self.settings.target.tensor_parallel
        if machine.gpus and ways > machine.gpus_a_node:
            return f"target.tensor_parallel={ways} needs that many GPUs on one node, which has {machine.gpus_a_node}."
        engines = self.settings.regenerate.engines
        if machine.gpus and engines and engines * ways > machine.gpus:
            return f"regenerate.engines={engines} needs {engines * ways} GPUs, and the plan is for {machine.gpus}."
        if layout.gpus <= machine.gpus:
            return None
        evaluator = " and an evaluator" if layout.evaluators.count else ""
        return (
            f"{counted(layout.capturers.count, 'engine')} of {counted(ways, 'GPU')} and "
            f"{counted(layout.trainers.count, 'trainer')}{evaluator} need {layout.gpus} GPUs, "
            f"and the plan is for {machine.gpus}."
        )

    @cached_property
    def disk_gb(self) -> dict[str, float]:
        tokens = self.load.samples * self.sample_tokens
        kept = self.settings.train.keep_checkpoints + 3  # the best, a stopgap, and the one being written
        sizes = {
            "answers": 30 * tokens,  # as text and ids, in the journal too, and tokenised
            "checkpoints": kept * 12 * self.drafter.parameters,
            "feature_cache": self._cached_share * self._epoch_bytes,
            "drafter": self.drafter.parameters * self.memory.itemsize,
        }
        return {name: size / 1e9 for name, size in sizes.items()}

    @cached_property
    def hours(self) -> dict[str, float]:
        start = GPU_START_SECONDS if self.machine.gpus else CPU_START_FLOPS / self.machine.card.flops
        take_turns = self.job.layout.shares_gpu or self.machine.gpus == 0
        training = sum(self.training_seconds.values()) if take_turns else max(self.training_seconds.values())
        seconds = {
            "regenerate": start * (self.load.kept.share < 1) + self._answering_seconds(),
            "train": start + training + self._scoring_seconds(),
            "evaluate": self._decoding_seconds(start) + self._timing_seconds(start) if self._held_out else 0,
        }
        return {name: value / 3600 for name, value in {**seconds, "total": sum(seconds.values())}.items()}

    @cached_property
    def _cached_share(self) -> float:
        return min(1.0, self.settings.cache.budget_gb * 1e9 / self._epoch_bytes)

    @cached_property
    def _engine_scale(self) -> float:
        """An engine's speed, in GPUs or in cores."""
        if self.machine.gpus == 0:
            return self.machine.cores**CPU_CORE_GAIN
        ways = self.settings.target.tensor_parallel
        return ways * PARALLEL_LOSS ** math.log2(ways)

    @cached_property
    def _token_seconds(self) -> float:
        """What an engine takes to compute one token in a large batch, without the head."""
        share = PREFILL_SHARE if self.machine.gpus else CPU_TARGET_SHARE
        if self.target.has_experts:
            share /= EXPERTS_SLOWDOWN
        return 2 * self.size.active / (share * self.machine.card.flops * self._engine_scale)

    @cached_property
    def _prefill_seconds(self) -> float:
        """The same with its attention, which in a long prompt costs more than the rest."""
        queries = self.target.depth * self.target.num_attention_heads * self.target.head_dim
        return self._token_seconds * (1 + 2 * queries * self.load.attended_tokens / self.size.active)

    def _pass_seconds(self, requests: float, tokens_each: int = 1) -> float:
        """One pass of decoding reads the weights and the caches, and computes."""
        share = BANDWIDTH_SHARE if self.machine.gpus else 1
        touched = (
            min(1.0, requests * tokens_each * self.size.active / self.size.parameters) if self.target.has_experts else 1
        )
        each_request = self.memory.request_bytes
        reading = (touched * self.memory.weight_bytes + requests * each_request) / (share * self.machine.card.bandwidth)
        with_head = 1 + self.target.vocab_size * self.target.hidden_size / self.size.active
        seconds = reading / self._engine_scale + requests * tokens_each * self._token_seconds * with_head
        if self.machine.gpus == 0:
            return CPU_DECODING_SLOWDOWN * seconds + self.target.depth * CPU_LAYER_FLOPS / self.machine.card.flops
        return seconds if ENGINES[self.settings.target.engine].is_server else seconds * OWN_DECODER_SLOWDOWN

    def _answering_seconds(self) -> float:
        engines = self.settings.regenerate.engines or max(1, self.machine.gpus // self.settings.target.tensor_parallel)
        if self.settings.target.url:
            engines = 1
        batch = min(self.memory.answered_at_once, max(1, self.load.samples / engines))
        prefill = self.load.prompt_tokens * self._prefill_seconds
        each = prefill + self._written_tokens * self._pass_seconds(batch) / batch
        return self.load.samples * (READING_SECONDS + (1 - self.load.kept.share) * each / engines)

    @cached_property
    def training_seconds(self) -> dict[str, float]:
        """How long each of those who take part is busy."""
        settings = self.settings
        train = settings.train
        drawn = self.job.identity.steps * train.batch_size
        captured = drawn - self._cached_share * max(0, drawn - self._samples)
        answer = max(1, self._written_tokens / self.load.answers)
        blocks = min(train.anchors, answer)
        rows = self._kept(self._reply_tokens, answer)
        flops = drawn * self.drafter.training_flops(rows, answer, blocks, self._mean_head_size())
        if train.activation_checkpointing:
            flops *= 1.25
        in_a_micro_batch = max(1, min(train.row_tokens / rows, train.row_blocks / blocks))
        micro_batches = math.ceil(train.batch_size / in_a_micro_batch)  # in a step
        capturers, trainers = settings.cluster.capturers, min(settings.cluster.trainers, micro_batches)
        if self.machine.gpus == 0:
            capturers = trainers = 1  # they share the cores
        return {
            "capturers": captured * self._computed_tokens * self._prefill_seconds / capturers,
            "trainers": flops / self._training_rate / trainers,
            "driver": self.job.identity.steps * micro_batches * DRIVER_SECONDS,
        }

    def _mean_head_size(self) -> float:
        """The number of different tokens in a text grows roughly as the root of its length."""
        whole = self.target.vocab_size
        if self.settings.train.head_coverage is None:
            return whole
        frequent = min(whole / 3, 20 * math.sqrt(self.load.samples * self._written_tokens))
        return frequent + (whole - frequent) * WHOLE_HEAD_SHARE

    @cached_property
    def _held_out(self) -> int:
        prompts = self.settings.eval.prompts
        return prompts if self.settings.eval.path else min(prompts, max(1, self.load.turns.count - self._samples))

    @property
    def _samples(self) -> int:
        return self.job.identity.data.samples

    def _scoring_seconds(self) -> float:
        """The target answers the held-out prompts twice, and each score passes every position through the drafter."""
        every = self.settings.eval.every
        if not self.job.is_scored:
            return 0.0
        decode = self.settings.decode
        tokens = self._usual_answer(decode.max_new_tokens)
        batch = min(self._held_out, decode.batch_size)
        prefill = self.load.prompt_tokens * self._prefill_seconds
        answering = 2 * self._held_out * (prefill + tokens * self._pass_seconds(batch) / batch)
        rows = self._kept(self.sample_tokens, tokens)
        flops = self.drafter.training_flops(rows, tokens, tokens, self.target.vocab_size) / 2
        each = flops / self._training_rate + self.sample_tokens * self._prefill_seconds
        return answering + self.job.identity.steps / every * 2 * self._held_out * each / self.job.layout.trainers.count

    @cached_property
    def _training_rate(self) -> float:
        """A trainer's operations a second."""
        if self.machine.gpus == 0:
            return CPU_TRAINING_SHARE * self.machine.card.flops * self._engine_scale
        return TRAINING_SHARE * self.machine.card.flops

    @cached_property
    def timed_engine(self) -> Description:
        pair = Pair.of_target(self.job.identity.drafter, self.target, self.settings.export.draft_vocabulary)
        return engine_to_time(self.settings, self.job.layout.device, self.target, pair)

    @property
    def _drafters(self) -> list[int]:
        """The proposals of those that are measured. Another drafter is taken to be like ours."""
        return [self.job.identity.drafter.proposals] * (1 + sum(name != LOOKUP for name in self.settings.eval.against))

    def _wave_seconds(self, load: int, proposals: int) -> float:
        """What so many requests take together, from their prefill to their ends."""
        passes = self._usual_answer(self.settings.decode.max_new_tokens) / (ACCEPTED_LENGTH if proposals else 1)
        return passes * self._pass_seconds(load, proposals + 1) + load * self.load.prompt_tokens * self._prefill_seconds

    def _decoding_seconds(self, start: float) -> float:
        """All prompts are decoded in batches, with each drafter and without."""
        decode = self.settings.decode
        if gguf_server(self.settings) and 1 in decode.timed_loads:  # whose timed answers serve for this too
            return 0
        batch = min(self._held_out, decode.batch_size)
        start = start if ENGINES[self.settings.target.engine].is_server else 0
        ways = self._drafters + [0] * decode.baseline
        return sum(start + self._held_out / batch * self._wave_seconds(batch, proposals) for proposals in ways)

    def _timing_seconds(self, start: float) -> float:
        decode = self.settings.decode
        rounds = rounds_of(decode, self._held_out, self.timed_engine.is_server)
        ours, *others = self._drafters
        arms = [ours]
        if decode.baseline and self.timed_engine.is_server:
            free = self.timed_engine.free_arms(self.target, ours) if self.settings.eval.against else []
            arms = [*proposals_to_try(ours), *others, *(arm.proposals or ours for arm in free), 0]
            arms += [ours] if free and gguf_server(self.settings) else []  # beside lookup
        elif decode.baseline:
            arms += [*others, 0]
        starts = 1 + (len(arms) - 1) * len(rounds) if self.timed_engine.is_server and rounds else 0
        waves: dict[int, float] = defaultdict(float)
        for slot in chain.from_iterable(rounds):
            waves[slot.load] += len(slot.prompts) / slot.load + (slot.load > 1)  # the last have to run to their ends
        return starts * start + sum(
            count * self._wave_seconds(load, proposals) for load, count in waves.items() for proposals in arms
        )
