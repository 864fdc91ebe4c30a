"""Price one set of choices for a target and its data. What the user has set stays as it is."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from jobs.config.merging import OUTRANKED
from jobs.config.schema import DEMO_TARGET, Settings
from jobs.config.validation import with_values
from jobs.config.values import is_among
from jobs.inputs.prompts import PromptReader
from jobs.inputs.sources import longest_sample
from jobs.inputs.target import as_served
from jobs.planning import choices
from jobs.planning.choices import Choices
from jobs.planning.counting import count_workload
from jobs.planning.engine_choice import EngineChoice, choose_engine
from jobs.planning.estimate import Estimate, longest_answer
from jobs.planning.machine import Machine, find_machine
from jobs.planning.workload import ASSUMED_PROMPTS, AssumedWorkload, Turns, Workload
from jobs.resolving.drafter import choose_drafter
from jobs.resolving.job import DataSize, Identity, Rows, resolve, steps_for
from jobs.training.prompts import given_sets, prompt_sources
from pipeline.data.chat.template import ChatFormat
from pipeline.data.sampling.split import HELD_OUT_SHARE
from pipeline.hub import ModelFiles
from pipeline.target.adapter import base_of, is_adapter
from pipeline.target.config import QUANTISATION_FILE, TargetConfig, read_config
from pipeline.target.contents import TOKENIZER, WEIGHT_INDEX
from pipeline.target.size import TargetSize, target_size
from pipeline.target.spec import TargetSpec, describe, find_target, read_target

GAINS_BY_BF16 = (
    1e9  # parameters. On a CPU, a smaller target spends its time elsewhere, and keeps the exactness of fp32.
)
LAYOUT_KEYS = ("target.tensor_parallel", "cluster.capturers", "cluster.trainers", "cluster.share_gpu")
# A warm start has its own drafter, and a run of given length or layer types needs no other.
SETTLED_BY = (
    *(("train.init_from", "drafter"), ("drafter.layer_types", "drafter.layers")),
    ("drafter.layer_types", "drafter.sliding_window"),
    *(("train.steps", "train.epochs"), ("train.epochs", "train.steps")),
    *((key, "cluster.share_gpu") for key in LAYOUT_KEYS),
    *OUTRANKED.items(),
)


@dataclass(frozen=True)
class Plan:
    chosen: Choices  # what the user had left open
    estimate: Estimate

    @property
    def settings(self) -> Settings:
        return self.estimate.settings

    @property
    def fits(self) -> bool:
        return self.estimate.obstacle is None


def open_choices(wanted: Choices, settings: Settings, given: Collection[str]) -> Choices:
    """Leave out what the user has set, and what would work against that."""
    closed = [*given, *(settled for key, settled in SETTLED_BY if key in given)]
    if not settings.decode.baseline or settings.decode.timed_prompts == 0:
        closed.append("decode.concurrency")
    return {key: value for key, value in wanted.items() if not is_among(key, closed)}


@dataclass(frozen=True)
class Pricer:
    settings: Settings
    given: frozenset[str]
    config: TargetConfig
    folder: Path  # with the config
    target: TargetSpec
    size: TargetSize
    workload: Workload
    machine: Machine
    tokenising: TargetSpec | None  # the target with its tokenizer, if the data was read with that
    measured_tokens: int = 0  # of the longest prompt of eval.path

    @cached_property
    def engine(self) -> EngineChoice:
        return choose_engine(self.settings, self.given, self.target, self.config, self.folder, self.machine.gpus > 0)

    def is_open(self, key: str) -> bool:
        return bool(open_choices({key: None}, self.settings, self.given))

    def price(self, wanted: Choices) -> Plan:
        chosen = open_choices(wanted, self.settings, self.given)
        settings = with_values(self.settings, chosen)
        longest = longest_sample(settings.data, self.target)
        load = self.workload.load(settings.data, longest)
        held_out = 0 if settings.eval.path else min(settings.eval.prompts, int(HELD_OUT_SHARE * load.samples))
        drafter = choose_drafter(settings, self.target)
        samples = max(1, round((load.samples - held_out) * load.answers))
        answer = max(longest_answer(settings) if load.kept.share < 1 else 0, load.kept.longest)
        data = DataSize(samples, longest, _most_rows(load.turns, answer, longest, drafter.reach))
        identity = Identity(drafter, steps_for(settings, data), data)
        job = resolve(settings, self.target, data, self.machine.gpus, identity)
        return Plan(
            chosen, Estimate(job, self.size, self.machine, load, self.workload, self.engine, self.measured_tokens)
        )

    def paced(self, wanted: Choices) -> Plan:
        """Price the choices with the scores and checkpoints that a run of their length gets."""
        estimate = self.price(wanted).estimate
        return self.price({**wanted, **choices.pace(estimate.job.identity.steps)})

    def on(self, machine: Machine) -> "Pricer":
        return replace(self, machine=machine)


def _most_rows(turns: Turns, answer: int, longest: int, reach: int | None) -> Rows:
    """Take every answer to be as long as it may, so that the real ones cannot outgrow the plan's memory."""
    most = longest if reach is None else min(longest, reach + answer)
    mean = min(most, turns.prompt_tokens + (turns.earlier_answers + 1) * answer)
    session = min(longest, turns.most * most) if turns.chats else 0
    return Rows(most, mean, session, turns.chats * session)


def open_pricer(
    settings: Settings,
    given: Collection[str],
    folder: Path | None = None,
    will_run: bool = False,
    reads_eval: bool = True,
) -> Pricer:
    """Read the target's config, and the data. Without any, a plan for GPUs assumes some. `folder` is the job's own."""
    chosen = settings.target
    path = chosen.path or DEMO_TARGET
    files = find_target(path, chosen.revision)
    model = base_of(files) if is_adapter(files) else files
    local = model.fetch(model.matching("config.json", QUANTISATION_FILE, WEIGHT_INDEX))
    config = read_config(local, trust_remote_code=False)
    target = replace(describe(config, files.name), files=files)
    if model is not files:
        target = replace(target, files=ModelFiles(files.name), adapter=files)
    size = target_size(target, config, local)
    machine = find_machine(settings.plan, settings.cluster, will_run, prefers_bf16=size.parameters >= GAINS_BY_BF16)
    workload: Workload = AssumedWorkload(settings.data.limit or ASSUMED_PROMPTS)
    tokenising = None
    has_data = settings.data.path is not None or machine.gpus == 0
    if (has_data or settings.eval.path) and model.matching(*TOKENIZER):
        tokenising = read_target(path, chosen.trust_remote_code, chosen.revision, with_weights=False)
        tokenising = as_served(tokenising, settings)
    if has_data:
        chat = ChatFormat(tokenising, settings.data.template_options) if tokenising else None
        workload = count_workload(settings.data, folder, chat, settings.regenerate.keep_replies)
    measured = 0
    if reads_eval and settings.eval.path and tokenising:
        recipe = open_choices(choices.on_gpus(), settings, given) if machine.gpus else {}  # for its eval.prompts
        measured = _longest_measured(with_values(settings, recipe), tokenising)
    return Pricer(settings, frozenset(given), config, local, target, size, workload, machine, tokenising, measured)


def _longest_measured(settings: Settings, target: TargetSpec) -> int:
    reader = PromptReader(settings.data, settings.decode, target, settings.seed)
    sets = given_sets(settings, prompt_sources(settings), reader)
    return max((len(prompt.input_ids) for prompts in sets.values() for prompt in prompts), default=0)
