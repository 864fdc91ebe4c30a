"""Choose the settings that fit, and of those the fastest. What the user has set stays as it is."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from actors.engines.registry import ENGINES, SERVERS, planned_engine
from jobs.config.merging import OUTRANKED
from jobs.config.schema import DEMO_TARGET, Settings
from jobs.config.validation import with_values
from jobs.config.values import is_among
from jobs.exporting.vocabulary import check_draft_vocabulary
from jobs.inputs.sources import longest_sample
from jobs.planning import choices
from jobs.planning.choices import Choices
from jobs.planning.estimate import Estimate
from jobs.planning.machine import CARDS, Machine
from jobs.planning.workload import Workload
from jobs.resolving.job import DataSize, resolve
from pipeline.data.sampling.split import HELD_OUT_SHARE
from pipeline.errors import require
from pipeline.serving.pair import Pair
from pipeline.target.adapter import base_of, is_adapter
from pipeline.target.config import read_config
from pipeline.target.contents import WEIGHT_INDEX
from pipeline.target.size import QUANTISATION_FILE, target_size
from pipeline.target.spec import describe, find_target

MOST_GPUS = 64  # that a suggestion may name
LAYOUT_KEYS = ("target.tensor_parallel", "cluster.capturers", "cluster.trainers", "cluster.share_gpu")
# A warm start has its own drafter, and a run of given length or layer types needs no other.
SETTLED_BY = (
    *(("train.init_from", "drafter"), ("train.steps", "train.epochs"), ("drafter.layer_types", "drafter.layers")),
    *((key, "cluster.share_gpu") for key in LAYOUT_KEYS),
    *OUTRANKED.items(),
)


@dataclass(frozen=True)
class Plan:
    chosen: Choices  # what the user had left open
    estimate: Estimate


def open_choices(wanted: Choices, settings: Settings, given: Collection[str]) -> Choices:
    """Leave out what the user has set, and what would work against that."""
    closed = [*given, *(settled for key, settled in SETTLED_BY if key in given)]
    if not settings.decode.baseline:
        closed.append("decode.concurrency")
    return {key: value for key, value in wanted.items() if not is_among(key, closed)}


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
        self._server = SERVERS[settings.plan.serve_with]
        self._drafter = self._server.planned_drafter(self._target, self._keeps_tokens)

    def plan(self, machine: Machine) -> Plan:
        """Return the best plan that fits, or else the one that comes nearest."""
        if machine.gpus:
            plan = self._on_gpus(machine)
            cluster = plan.estimate.settings.cluster
            more = choices.store(
                machine, cluster.capturers + cluster.trainers, plan.estimate.memory.micro_batch_in_store
            )
        else:
            plan = self._with_choices({**choices.on_a_cpu(self._target), **self._drafter}, machine)
            more = {}
        more |= choices.pace(plan.estimate.job.identity.steps, plan.estimate.hours["train"])
        plan = self._with_choices({**plan.chosen, **more}, machine)
        drafter = plan.estimate.job.identity.drafter
        check_draft_vocabulary(self._settings.export.draft_vocabulary, drafter, self._target)
        reason = self._server.refusal(Pair.of_target(drafter, self._target, self._settings.export.draft_vocabulary))
        require(
            reason is None or "plan.serve_with" not in self._given,
            f"{self._server.title} would not serve this drafter. {reason} Change it, or plan.serve_with.",
        )
        return plan

    def _with_choices(self, wanted: Choices, machine: Machine) -> Plan:
        chosen = open_choices(wanted, self._settings, self._given)
        settings = with_values(self._settings, chosen)
        records = self._workload.samples
        held_out = 0 if settings.eval.path else min(settings.eval.prompts, int(HELD_OUT_SHARE * records))
        data = DataSize(records - held_out, longest_sample(settings.data, self._target))
        job = resolve(settings, self._target, data, machine.gpus)
        return Plan(chosen, Estimate(job, self._size, machine, self._workload))

    def what_would_fit(self, machine: Machine) -> list[str]:
        """Name the fewest GPUs of each kind, from this one up, that the job fits on when its layout is left open."""
        planner = self
        if any(key in self._given for key in LAYOUT_KEYS):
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

    def _on_gpus(self, machine: Machine) -> Plan:
        engine = planned_engine(self._server.name, self._keeps_tokens)
        common = {"target.engine": engine, **choices.on_gpus(self._workload, machine), **self._drafter}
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
            estimate = self._with_choices({**common, "target.tensor_parallel": ways}, machine).estimate
            if estimate.memory.engine_fits or not ENGINES[estimate.settings.target.engine].is_server:
                break
        return estimate.settings.target.tensor_parallel

    def _each_split(self, wanted: Choices, machine: Machine) -> Iterator[Plan]:
        cluster = self._settings.cluster
        capturers = cluster.capturers if "cluster.capturers" in self._given else None
        trainers = cluster.trainers if "cluster.trainers" in self._given else None
        gpus = 1 if cluster.share_gpu else max(1, machine.gpus - cluster.evaluator_gpus)
        shared_out = replace(machine, gpus=gpus)
        for split in choices.splits(shared_out, wanted["target.tensor_parallel"], capturers, trainers):
            yield self._with_choices({**wanted, **split}, machine)
