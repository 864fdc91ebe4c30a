"""A drafter and its target, as far as launch commands and model cards need to know them."""

from dataclasses import dataclass, field
from typing import Any

from pipeline.drafters.config import DrafterConfig
from pipeline.serving.origin import Origin
from pipeline.target.spec import TargetSpec
from pipeline.training.checkpoint import RunState


@dataclass(frozen=True)
class ServingBudget:
    """How a server is started on the hardware that the pair was planned or trained on."""

    card: str | None  # None on a CPU
    card_gb: float | None
    tensor_parallel: int
    arguments: dict[str, dict[str, Any]]  # by engine and by the names of its Python options, without secrets
    sized: list[str]  # the engines that have room on the card, and whose arguments share its memory out


@dataclass(frozen=True, kw_only=True)
class Pair:
    config: DrafterConfig
    target_path: str  # what an engine loads
    target_type: str
    target_architecture: str | None
    target_gguf: str | None = None  # set once llama.cpp's files are written: this one, and one in the drafter's folder
    gguf_precision: str | None = None  # of target_gguf
    target_commit: str | None = None  # on the Hub
    tensor_parallel: int = 1  # what an engine needed to load the target
    trust_remote_code: bool = False
    draft_vocabulary: int | None = None  # how many tokens the drafter keeps, unless it keeps all
    origin: Origin = field(default_factory=Origin)
    is_retargeted: bool = False  # whether the drafter is known to have been trained for another target
    is_unchecked: bool = False  # whether its former card said that its run had no full start-up check
    budget: ServingBudget | None = None

    @classmethod
    def of_run(cls, state: RunState, draft_vocabulary: int | None = None) -> "Pair":
        return cls(
            config=state.config,
            target_path=state.target_path,
            target_type=state.target_type,
            target_architecture=state.target_architecture,
            target_commit=state.target_commit,
            tensor_parallel=state.tensor_parallel,
            trust_remote_code=state.trust_remote_code,
            draft_vocabulary=draft_vocabulary,
            origin=Origin.of_run(state),
        )

    @classmethod
    def of_target(
        cls, config: DrafterConfig, target: TargetSpec, draft_vocabulary: int | None = None, tensor_parallel: int = 1
    ) -> "Pair":
        return cls(
            config=config,
            target_path=target.path,
            target_type=target.model_type,
            target_architecture=target.architecture,
            target_commit=target.files.commit,
            tensor_parallel=tensor_parallel,
            trust_remote_code=target.trust_remote_code,
            draft_vocabulary=draft_vocabulary,
        )

    def server_arguments(self, engine: str) -> dict[str, Any]:
        return self.budget.arguments.get(engine, {}) if self.budget else {}

    def loading_flags(self) -> list[str]:
        """Return the flags that SGLang and vLLM, which spell them alike, need to load the target."""
        flags = ["--revision", self.target_commit] if self.target_commit else []
        if self.tensor_parallel > 1:
            flags += ["--tensor-parallel-size", str(self.tensor_parallel)]
        if self.trust_remote_code:
            flags += ["--trust-remote-code"]
        return flags
