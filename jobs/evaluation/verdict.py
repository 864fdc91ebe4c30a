"""Whether to deploy the drafter. Every place that says so shows these words."""

from dataclasses import dataclass

from jobs.config.schema import LOOKUP
from jobs.evaluation.speeds import FEWEST_TIMED
from jobs.reporting.console import counted
from pipeline.decoding.statistics import is_above, is_below
from pipeline.serving.figures import ARM_TITLES, Arm, Comparison, Deploy, SpeedUnderLoad

NOT_A_SERVER = "That decoder is not a server: to time yours, run `blockdraft eval` with its target.engine."


@dataclass(frozen=True, kw_only=True)
class Evidence:
    server: str | None  # its title. None for our own decoder.
    speed: list[SpeedUnderLoad]
    rivals: list[Arm]  # that were timed
    failed: list[Arm]
    loads_not_run: list[int]
    accept_length: float
    against: list[Comparison]
    is_unseen: bool  # whether the drafter is new to the timed prompts


def judge(evidence: Evidence) -> tuple[Deploy, str]:
    if round(evidence.accept_length, 2) <= 1:
        return "no", "The target accepted next to none of the drafter's proposals, so it only adds work."
    gaps = []
    if evidence.failed:
        gaps.append(f"The timing of {_listed([arm.title for arm in evidence.failed])} failed.")
    if evidence.loads_not_run:
        gaps.append(f"A load of {_listed(list(map(str, evidence.loads_not_run)))} could not be timed.")
    if not evidence.speed:
        cure = "Leave decode.baseline and decode.timed_prompts unset to measure that."
        return "unclear", " ".join(["Its speed was not compared with plain decoding's.", *(gaps or [cure])])
    deploy, finding = _by_speed(evidence.speed)
    if deploy == "yes" and (doubt := _doubt(evidence)):
        deploy, finding = "unclear", doubt
    where = evidence.server or "blockdraft's own decoder"
    rivals = _listed(list(dict.fromkeys(ARM_TITLES[arm.kind] for arm in evidence.rivals)))
    fastest = "the fastest of them" if len(evidence.rivals) > 1 else "that"
    figures = _listed(list(map(_gain, evidence.speed)))
    timed = f"It was timed in {where} against {rivals}. Its speed over {fastest} is {figures}."
    return deploy, " ".join([finding, timed, *gaps, *([] if evidence.server else [NOT_A_SERVER])])


def _by_speed(speed: list[SpeedUnderLoad]) -> tuple[Deploy, str]:
    faster = [one for one in speed if is_above(one.gain_interval, 1)]
    slower = [one for one in speed if is_below(one.gain_interval, 1)]
    if faster == speed:
        return "yes", "The drafter is the fastest at every load timed."
    if slower and not faster:
        return "no", f"The drafter is slower than going without it, {_at(slower)}."
    if any(one.gain_interval is None for one in speed):
        cure = "Give it more unseen prompts, by eval.prompts and decode.timed_prompts."
        needed = f"it takes {FEWEST_TIMED}, not counting any that chose the command"
        return "unclear", f"Too few prompts were timed to say: {needed}. {cure}"
    if faster:
        rest = f"slower {_at(slower)}" if slower else "within the noise at the other loads"
        return "unclear", f"The drafter is faster {_at(faster)}, and {rest}. Set decode.concurrency to your own load."
    return "unclear", "The difference is within the noise. More decode.timed_prompts and decode.rounds narrow it."


def _doubt(evidence: Evidence) -> str | None:
    """Say why a drafter that won all its timings may still not be the best."""
    if not evidence.is_unseen:
        return "The drafter was trained on the timed prompts, and will do worse on new ones. Set eval.path to such."
    if evidence.loads_not_run:
        return "The drafter is the fastest at the loads that could be timed. Set decode.concurrency to your own load."
    failed = {arm.kind for arm in evidence.failed}
    if "mtp" in failed:
        return f"The drafter is the fastest of those timed, but {ARM_TITLES['mtp']} may be faster."
    timed = {arm.kind for arm in evidence.rivals} - failed
    for one in evidence.against:
        kind = "lookup" if one.name == LOOKUP else "other"
        if one.verdict != "better" and kind not in timed:
            return f"The drafter's accepted length is not clearly above {ARM_TITLES[kind]}'s, and that was not timed."
    return None


def _gain(one: SpeedUnderLoad) -> str:
    spread = " ({:.2f} to {:.2f})".format(*one.gain_interval) if one.gain_interval else ""
    return f"{one.gain:.2f}{spread} at a load of {one.concurrency}"


def _at(speed: list[SpeedUnderLoad]) -> str:
    *before, last = (one.concurrency for one in speed)
    return f"at a load of {_listed([*map(str, before), counted(last, 'request')])}"


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
