"""What a drafter was measured to do. The fields are the keys that docs/evaluation.md explains."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Acceptance:
    accept_length: float
    accept_length_interval: list[float] | None
    acceptance_by_position: list[float]
    prompts: int
    rounds: int


@dataclass(frozen=True)
class AcceptanceByTurn(Acceptance):
    turns: list[Acceptance]


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float | None
    plain_tokens_per_second: float | None
    speedup: float | None


@dataclass(frozen=True)
class BatchedSpeed(Speed):
    batch_size: int


@dataclass(frozen=True)
class SpeedUnderLoad:
    concurrency: int
    tokens_per_second: float
    plain_tokens_per_second: float
    speedup: float
    best_proposals: int
    speedup_with_best: float


@dataclass(frozen=True)
class Measurement(Speed, Acceptance):
    """The acceptance of all prompts, and the speed of one prompt at a time."""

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
    most_running: int | None = None  # the requests that a serving engine had room for
    loads_not_run: list[int] = field(default_factory=list)
