"""Measure in llama.cpp. It is slow on a CPU, so its timed answers also give the accepted lengths and the outputs."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from actors.engines.protocol import Draft
from actors.engines.registry import GGUF_SERVER, serving_budget
from actors.engines.trials import WARM_UP_TOKENS, Timing, Trial
from actors.runtime.nodes import nodes_at_hand
from jobs.config.schema import Settings
from jobs.evaluation.arms import proposals_to_try
from jobs.evaluation.decoding import Pass
from jobs.evaluation.setup import Candidate, MeasurementSetup, longest_request
from jobs.evaluation.standings import PLAIN
from jobs.evaluation.timing import Timed, Visitor
from jobs.inputs.gguf import gguf_target
from jobs.reporting.console import counted, say
from jobs.resolving.layout import Layout
from pipeline.decoding.requests import Request
from pipeline.errors import UserError, require
from pipeline.serving.figures import Arm
from pipeline.serving.folder import read_drafter
from pipeline.serving.gguf import DRAFT_FILE, TARGET_FILE
from pipeline.serving.gguf.drafter import write_gguf_drafter
from pipeline.serving.pair import ServingBudget

WARM_UP_PROMPT = 8  # tokens
OURS_TO_SET = ("model", "model_draft", "spec_draft_model", "spec_type", "spec_draft_n_max", "cache_ram")


def check_gguf_settings(settings: Settings) -> None:
    decode = settings.decode
    require(
        not (decode.mask_drafter or decode.regex),
        "llama.cpp has no decode.mask_drafter or decode.regex. Leave them unset.",
    )
    require(
        not settings.target.llamacpp_options.keys() & {"spec_draft_p_min", "draft_p_min"},
        "blockdraft sets llama.cpp's spec_draft_p_min itself. Set decode.confidence_threshold in its place.",
    )
    for name in OURS_TO_SET:
        require(
            name not in settings.target.llamacpp_options,
            f"blockdraft sets llama.cpp's {name} itself. Leave it out. A file of your own goes in target.gguf.",
        )


def check_gguf_server(settings: Settings, layout: Layout) -> None:
    check_gguf_settings(settings)
    with nodes_at_hand(settings.cluster.address, layout.gpus) as nodes:
        nodes.open_to(layout.capturers).ask(partial(GGUF_SERVER.check_flags, settings.target.llamacpp_options))


def check_gguf_context(settings: Settings, sets: dict[str, list[Request]]) -> None:
    options = settings.target.llamacpp_options
    size, parallel = options.get("ctx_size") or 0, options.get("parallel") or _load(settings)
    require(
        isinstance(size, int) and isinstance(parallel, int),
        "target.llamacpp_options.ctx_size and parallel take whole numbers, such as 4096 and 1.",
    )
    shares = 1 if options.get("kv_unified") else max(1, parallel)
    longest = longest_request(sets, settings.decode)
    require(
        not size or size >= shares * longest,
        f"target.llamacpp_options.ctx_size is {size:,}, for {counted(shares, 'request')} at once, and a request may "
        f"have {longest:,} tokens with its answer. Set it to {shares * longest:,} or more.",
    )


def _load(settings: Settings) -> int:
    return max(settings.decode.timed_loads, default=1)


def with_gguf_flags(budget: ServingBudget, settings: Settings, threads: int | None) -> ServingBudget:
    name, load = GGUF_SERVER.name, _load(settings)
    options = {"threads": threads, "parallel": load, **settings.target.llamacpp_options}
    own = serving_budget(name, options, dtype="", requests=load, ways=1, gpu=None)
    return replace(budget, arguments=budget.arguments | {name: own.arguments[name]})


@dataclass(frozen=True)
class GgufArms:
    commands: dict[Arm, str]
    of_draft: dict[Draft | None, Arm]  # each drafter as it was trained, and plain decoding
    precision: str


def gguf_arms(setup: MeasurementSetup, budget: ServingBudget, copies: Path) -> GgufArms:
    """The files are written under `copies`, unless the job has just exported them."""
    settings = setup.settings
    target = gguf_target(settings, setup.target)

    def written(one: Candidate) -> str:
        draft, folder = one.draft, one.copy_in(copies, setup.target)
        folder.mkdir(parents=True, exist_ok=True)
        drafter = read_drafter(draft.path, setup.target, proposals=draft.proposals, commit=draft.commit)
        write_gguf_drafter(folder / DRAFT_FILE, drafter, target)
        return str(folder)

    pair, folder = replace(setup.ours.pair, budget=budget), setup.ours.draft.path
    if pair.target_gguf is None:
        say(f"Writing the GGUF files to {copies}")
        copies.mkdir(exist_ok=True)
        file = target.place(copies / f"{setup.target.fingerprint[:12]}-{TARGET_FILE}")
        pair, folder = replace(pair, target_gguf=str(file)), written(setup.ours)
    ours = Arm("drafter", pair.config.proposals, folder, confidence_threshold=settings.decode.confidence_threshold)
    of_draft: dict[Draft | None, Arm] = {setup.ours.draft: ours, None: PLAIN}
    pairs = {ours: pair}
    if settings.decode.baseline and GGUF_SERVER.fewer_proposals(pair.config):
        pairs |= {replace(ours, proposals=count): pair for count in proposals_to_try(ours.proposals)}
    for other in setup.others.values():
        arm = Arm("other", other.pair.config.proposals, written(other))
        pairs[of_draft.setdefault(other.draft, arm)] = replace(pair, config=other.pair.config)
    if settings.decode.baseline:
        if settings.eval.against:
            is_sized = any(name.startswith("spec_ngram_simple_size") for name in settings.target.llamacpp_options)
            lookups = [Arm("lookup")] if is_sized else GGUF_SERVER.free_arms(setup.target, ours.proposals)
            pairs |= dict.fromkeys([replace(ours, with_lookup=True), *lookups], pair)
        pairs[PLAIN] = pair
    return GgufArms({arm: GGUF_SERVER.command(own, arm) for arm, own in pairs.items()}, of_draft, target.precision)


def warming_briefly(visit: Visitor) -> Visitor:
    """Where requests run alone, the others only warm up, and a long prompt takes seconds."""

    def brief(trial: Trial) -> Trial:
        return replace(trial, others=[_brief(trial.others[0])])

    return lambda arm, trials: visit(arm, [brief(trial) if trial.load == 1 else trial for trial in trials])


def check_servers_answer(visit: Visitor, arms: GgufArms, request: Request) -> None:
    """Nothing can be reported without these arms' answers, so one that gives none is found before the timing."""
    for arm in reversed(arms.commands):  # the last stays up for the first turn
        if arm in arms.of_draft.values():
            _ask(visit, arm, [_brief(request)])


def _brief(request: Request) -> Request:
    return Request(request.input_ids[:WARM_UP_PROMPT], room=WARM_UP_TOKENS)


def _ask(visitor: Visitor, arm: Arm, requests: list[Request]) -> list[Timing]:
    visit = visitor(arm, [Trial(1, requests, requests[:1], 1)])
    if isinstance(visit, str) or visit.left_out:
        cause = visit if isinstance(visit, str) else visit.left_out[1]
        raise UserError(f"{cause} It was to serve {arm.title}. Its output is in logs/. Mend that, and run again.")
    return visit.timings[1]


@dataclass(frozen=True)
class TimedAnswers:
    visit: Visitor
    arms: GgufArms
    timed: Timed
    requests: list[Request]  # by the numbers that the samples have

    def __call__(self, requests: list[Request], draft: Draft | None, how: str) -> Pass:
        """Ask the server only for the answers that it has not given alone in a timing."""
        arm = self.arms.of_draft[draft]
        samples = [*self.timed.choosing.get(arm, ()), *self.timed.reported.get(arm, ())]
        known = {tuple(self.requests[one.prompt].input_ids): one.timing for one in samples if one.load == 1}
        missing = {tuple(one.input_ids): one for one in requests if tuple(one.input_ids) not in known}
        if missing:
            say(f"Prompts still to decode {how}: {len(missing)}")
            known |= zip(missing, _ask(self.visit, arm, list(missing.values())), strict=True)
        timings = [known[tuple(one.input_ids)] for one in requests]
        return Pass([one.answer for one in timings], 1, sum(one.seconds for one in timings))
