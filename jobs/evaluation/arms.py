"""Which engine is timed, and the ways to decode that it is timed with."""

from dataclasses import replace
from pathlib import Path

from actors.engines.description import Description
from actors.engines.protocol import Draft
from actors.engines.registry import ENGINES
from jobs.config.schema import Settings
from jobs.evaluation.decoding import Decoded
from jobs.evaluation.setup import MeasurementSetup
from jobs.evaluation.standings import PLAIN
from jobs.inputs.gguf import gguf_server
from pipeline.decoding.statistics import acceptance
from pipeline.errors import UserError
from pipeline.serving.figures import Arm
from pipeline.serving.pair import Pair, ServingBudget
from pipeline.target.spec import TargetSpec

WORTH_A_TURN = 1.15  # by how much a longer lookup must raise the accepted length, to be timed too


def engine_to_time(settings: Settings, device: str, target: TargetSpec, *pairs: Pair) -> Description:
    """On GPUs, our own decoder says little about a server, so the one that will serve takes its place if it can."""
    if server := gguf_server(settings):
        return server
    running, serving = ENGINES[settings.target.engine], ENGINES.get(settings.plan.serve_with)
    if running.is_server or device == "cpu" or settings.decode.needs_own_decoder or serving is None:
        return running
    try:
        for pair in pairs:
            serving.check_target(target, pair.config)
    except UserError:
        return running
    return running if any(map(serving.refusal, pairs)) else serving


def proposals_to_try(trained: int) -> list[int]:
    """Halve, since the speed changes slowly with the number: 15, 7, 3; or 3, 1."""
    counts = [trained, trained // 2]
    while counts[-1] > 4:
        counts.append(counts[-1] // 2)
    return [count for count in counts if count]


def own_arms(setup: MeasurementSetup) -> dict[Arm, Draft | None]:
    arms: dict[Arm, Draft | None] = {Arm("drafter", setup.ours.pair.config.proposals): setup.ours.draft}
    if setup.settings.decode.baseline:
        arms |= {Arm("other", one.pair.config.proposals, one.draft.path): one.draft for one in setup.others.values()}
        arms[PLAIN] = None
    return arms


def server_arms(
    setup: MeasurementSetup, decoded: Decoded, server: Description, budget: ServingBudget, dtype: str, copies: Path
) -> dict[Arm, str]:
    """Return each arm's command. Drafters in another trainer's form are written again under `copies`."""
    pair = replace(setup.ours.pair, budget=budget)
    trained = pair.config.proposals
    folder = setup.ours.served_folder(copies, setup.target, dtype)
    compares = setup.settings.decode.baseline
    counts = proposals_to_try(trained) if compares and server.fewer_proposals(pair.config) else [trained]
    pairs = {Arm("drafter", count, folder): pair for count in counts}
    if compares:
        for other in setup.others.values():
            config = other.pair.config
            arm = Arm("other", config.proposals, other.served_folder(copies, setup.target, dtype))
            pairs[arm] = replace(pair, config=config, draft_vocabulary=other.pair.draft_vocabulary)
        for count in _lookup_lengths(decoded, trained) if setup.settings.eval.against else ():
            pairs |= dict.fromkeys(server.free_arms(setup.target, count), pair)
        pairs[PLAIN] = pair
    return {arm: server.command(own, arm) for arm, own in pairs.items()}


def _lookup_lengths(decoded: Decoded, proposals: int) -> list[int]:
    """Where answers copy long runs, the drafter's number of proposals would hold lookup back."""
    counts = [proposals, 2 * proposals + 1]
    short, long = (acceptance(decoded.lookup_counts(count)).accept_length for count in counts)
    return counts if long >= WORTH_A_TURN * short else counts[:1]
