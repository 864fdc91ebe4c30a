"""Choose the settings that fit, and of those the fastest. What the user has set stays as it is."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from actors.engines.registry import ENGINES
from jobs.config.schema import DEMO_TARGET, Settings
from jobs.config.values import is_given, with_values
from jobs.exporting.vocabulary import check_draft_vocabulary
from jobs.planning import choices
from jobs.planning.choices import Choices
from jobs.planning.estimate import Estimate
from jobs.planning.machine import CARDS, Machine
from jobs.planning.workload import Workload
from jobs.training.drafter import config_from_sizes
from pipeline.errors import require
from pipeline.serving.commands import refusals
from pipeline.serving.pair import Pair
from pipeline.target.adapter import base_of, is_adapter
from pipeline.target.config import read_config
from pipeline.target.contents import WEIGHT_INDEX
from pipeline.target.size import QUANTISATION_FILE, target_size
from pipeline.target.spec import describe, find_target

SERVER_NAMES = {"sglang": "SGLang", "vllm": "vLLM", "llamacpp": "llama.cpp"}
MOST_GPUS = 64  # that a suggestion may name
LAYOUT_KEYS = ("target.tensor_parallel", "cluster.capturers", "cluster.trainers", "cluster.share_gpu")
# A warm start has its own drafter, and a run of given length or layer types needs no other.
SETTLED_BY = {"train.init_from": "drafter.", "train.steps": "train.epochs", "drafter.layer_types": "drafter.layers"}


@dataclass(frozen=True)
class Plan:
    chosen: Choices  # what the user had left open
    estimate: Estimate


class Planner:
    def __init__(self, settings: Settings, given: Collection[str], workload: Workload) -> None:
        self._settings = settings
        self._given = set(given)
        self._workload = workload
        self._keeps_tokens = settings.export.draft_vocabulary is not None
        files = find_target(settings.target.path or DEMO_TARGET, settings.target.revision)
        model = base_of(files) if is_adapter(files) else files
        folder = model.fetch(model.matching("config.json", QUANTISATION_FILE, WEIGHT_INDEX))
        config = read_config(folder, trust_remote_code=False)
        self._target = describe(config, files.name)
        self._size = target_size(self._target, config, folder)

    def plan(self, machine: Machine) -> Plan:
        """Return the best plan that fits, or else the one that comes nearest."""
        serve_with = self._settings.plan.serve_with
        if machine.gpus:
            plan = self._on_gpus(machine)
            cluster = plan.estimate.settings.cluster
            more = choices.store(machine, cluster.capturers + cluster.trainers, plan.estimate.micro_batch_in_store)
        else:
            plan = self.with_choices(
                {**choices.on_a_cpu(self._target), **choices.drafter_for(serve_with, self._target, self._keeps_tokens)},
                machine,
            )
            more = {}
        more |= choices.pace(plan.estimate.steps, plan.estimate.hours["train"])
        plan = self.with_choices({**plan.chosen, **more}, machine)
        check_draft_vocabulary(self._settings.export.draft_vocabulary, plan.estimate.config, self._target)
        pair = Pair.of_target(plan.estimate.config, self._target, self._settings.export.draft_vocabulary)
        reason = refusals(pair).get(SERVER_NAMES[serve_with])
        require(
            reason is None or not is_given("plan.serve_with", self._given),
            f"{SERVER_NAMES[serve_with]} would not serve this drafter. {reason} Change it, or plan.serve_with.",
        )
        return plan

    def with_choices(self, wanted: Choices, machine: Machine) -> Plan:
        chosen = {key: value for key, value in wanted.items() if self._is_open(key)}
        settings = with_values(self._settings, chosen)
        config = config_from_sizes(settings.drafter, settings.train, self._target)
        return Plan(chosen, Estimate(settings, config, self._target, self._size, machine, self._workload))

    def what_would_fit(self, machine: Machine) -> list[str]:
        """Name the fewest GPUs of each kind, from this one up, that the job fits on when its layout is left open."""
        planner = self
        if any(is_given(key, self._given) for key in LAYOUT_KEYS):
            planner = Planner(self._settings, self._given - set(LAYOUT_KEYS), self._workload)
        found = []
        for card in sorted(CARDS.values(), key=lambda card: card.memory):
            if card.name == machine.card.name or not machine.gpus or card.memory > machine.card.memory:
                counts = (2**power for power in range(MOST_GPUS.bit_length()))
                fitting = (n for n in counts if planner._on_gpus(Machine(card, n)).estimate.obstacle is None)
                count = next(fitting, None)
                if count is not None:
                    found.append(f"plan.gpus={count} plan.gpu={card.name}")
        return found

    def _is_open(self, key: str) -> bool:
        if key == "decode.concurrency" and not self._settings.decode.baseline:
            return False
        if key.startswith("regenerate.") and is_given(key.replace("regenerate.", "decode."), self._given):
            return False
        if key == "cluster.share_gpu" and any(is_given(one, self._given) for one in LAYOUT_KEYS):
            return False
        is_settled = any(key.startswith(start) and is_given(by, self._given) for by, start in SETTLED_BY.items())
        return not is_settled and not is_given(key, self._given)

    def _on_gpus(self, machine: Machine) -> Plan:
        serve_with = self._settings.plan.serve_with
        common = {
            **choices.on_gpus(self._workload, machine, serve_with, self._keeps_tokens),
            **choices.drafter_for(serve_with, self._target, self._keeps_tokens),
        }
        common["target.tensor_parallel"] = self._fewest_ways(common, machine)
        for size in choices.trainer_sizes():
            plans = list(self._each_split({**common, **size}, machine))
            fitting = [plan for plan in plans if plan.estimate.obstacle is None]
            if fitting:
                return min(fitting, key=lambda plan: plan.estimate.hours["train"])
        return plans[0]

    def _fewest_ways(self, common: Choices, machine: Machine) -> int:
        """Return the fewest GPUs that hold an engine, or else the most that one can have."""
        for ways in choices.engine_sizes(self._target, machine):
            estimate = self.with_choices({**common, "target.tensor_parallel": ways}, machine).estimate
            if estimate.engine_fits or not ENGINES[estimate.settings.target.engine].is_server:
                break
        return estimate.settings.target.tensor_parallel

    def _each_split(self, wanted: Choices, machine: Machine) -> Iterator[Plan]:
        cluster = self._settings.cluster
        capturers = cluster.capturers if is_given("cluster.capturers", self._given) else None
        trainers = cluster.trainers if is_given("cluster.trainers", self._given) else None
        gpus = 1 if cluster.share_gpu else max(1, machine.gpus - cluster.evaluator_gpus)
        shared_out = replace(machine, gpus=gpus)
        for split in choices.splits(shared_out, wanted["target.tensor_parallel"], capturers, trainers):
            yield self.with_choices({**wanted, **split}, machine)
