"""What a drafter was measured to do. The fields are the keys that docs/files.md explains.

A field that an earlier release's summary lacks has a default, so that the summary still opens.
"""

from dataclasses import dataclass, field
from typing import Literal

from typing_extensions import TypedDict

Interval = list[float] | None  # 95%. None where there are too few prompts to say.
Deploy = Literal["yes", "no", "unclear"]
ArmKind = Literal["drafter", "plain", "lookup", "mtp", "other"]
ARM_TITLES = {
    "drafter": "the drafter",
    "plain": "plain decoding",
    "lookup": "lookup",
    "mtp": "the target's MTP head",
    "other": "another drafter",
}


@dataclass(frozen=True)
class Acceptance:
    accept_length: float
    accept_length_interval: Interval
    acceptance_by_position: list[float]
    prompts: int
    rounds: int


@dataclass(frozen=True)
class AcceptanceByTurn(Acceptance):
    turns: list[Acceptance]


# The prompts whose lengths in tokens lie between `from` and `to`, both included. No class can have a field `from`.
ByContext = TypedDict(
    "ByContext",
    {
        "from": int,
        "to": int,
        "prompts": int,
        "accept_length": float,
        "accept_length_interval": Interval,
        "lookup_accept_length": float | None,
    },
)


@dataclass(frozen=True)
class Comparison:
    """The accepted length of lookup or of another drafter, on the same prompts."""

    name: str
    accept_length: float
    difference: float  # ours less theirs
    difference_interval: Interval
    verdict: Literal["better", "worse", "unclear"]


@dataclass(frozen=True)
class Arm:
    """One way to decode, which is timed against the others."""

    kind: ArmKind
    proposals: int = 0
    draft: str | None = None  # the folder that is served
    with_lookup: bool = False  # whether lookup proposes where it finds a match, and the drafter elsewhere
    confidence_threshold: float = 0.0  # on a server, a block ends before the first proposal whose confidence is lower

    @property
    def title(self) -> str:
        """It names no path, so it may stand on a card."""
        proposals = f" with {self.proposals} proposal{'s' * (self.proposals > 1)}" if self.proposals else ""
        cut = f" cut at a confidence of {self.confidence_threshold:g}" if self.confidence_threshold else ""
        return ARM_TITLES[self.kind] + proposals + cut + " beside lookup" * self.with_lookup


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float | None
    plain_tokens_per_second: float | None
    speedup: float | None


@dataclass(frozen=True)
class BatchedSpeed(Speed):
    batch_size: int


@dataclass(frozen=True)
class ArmUnderLoad:
    concurrency: int
    tokens_per_second: float
    speedup: float  # over plain decoding
    speedup_interval: Interval
    first_token_seconds: float  # the median
    p95_seconds: float  # of a whole request


@dataclass(frozen=True)
class Tried:
    """An arm's figures. Its speed-up is the geometric mean of those at each load."""

    arm: Arm
    command: str | None  # None in our own decoder
    speedup: float
    speedup_interval: Interval
    loads: list[ArmUnderLoad]
    cache_tokens: int | None  # that its server had room for
    changed_answers: int | None = None  # the timed ones that differ from plain decoding's. None with sampling.


@dataclass(frozen=True)
class SpeedUnderLoad:
    """The drafter at one load, with the number of proposals that did best over all loads."""

    concurrency: int
    tokens_per_second: float
    plain_tokens_per_second: float
    speedup: float
    best_proposals: int  # at this load
    speedup_with_best: float
    speedup_interval: Interval = None
    first_token_seconds: float | None = None
    plain_first_token_seconds: float | None = None
    p95_seconds: float | None = None
    plain_p95_seconds: float | None = None
    rival: str | None = None  # the title of the fastest arm without the drafter
    gain: float | None = None  # the speed-up over that
    gain_interval: Interval = None
    prompts: int | None = None


@dataclass(frozen=True, kw_only=True)
class Measurement(Speed, Acceptance):
    """The acceptance of all prompts, and the speed at the lowest load."""

    prompts_trained_on: int | None
    target: str
    draft: str
    weights_sha256: str | None
    engine: str
    dtype: str
    temperature: float
    identical_prompts: int | None
    identical_to_plain: bool | None
    batched: BatchedSpeed
    speed: list[SpeedUnderLoad]
    break_even_concurrency: float | None
    sets: dict[str, AcceptanceByTurn | Acceptance]
    against: list[Comparison] = field(default_factory=list)
    by_context: list[ByContext] = field(default_factory=list)
    longest_prompt: int | None = None
    prompts_past_training: int | None = None  # those longer than anything that the drafter was trained on
    deploy: Deploy = "unclear"
    deploy_reason: str = "It was timed by an earlier blockdraft, without intervals. `blockdraft eval` times it again."
    timed_with: str | None = None  # the engine
    winner: Arm | None = None  # on a server
    command: str | None = None  # the winner's
    tried: list[Tried] = field(default_factory=list)
    not_timed: list[str] = field(default_factory=list)  # what was left out, and why. These may name paths.
    cache_lost: float | None = None  # the share of a plain server's cache that the drafter takes
    most_running: int | None = None  # the requests that a server had room for
    loads_not_run: list[int] = field(default_factory=list)
    hardware: str | None = None
    versions: dict[str, str] = field(default_factory=dict)  # of blockdraft and the timed engine
    date: str | None = None
