"""What an engine is asked to hold, and the memory that it is given for that. Bytes are those on each of its GPUs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from pipeline.errors import require

if TYPE_CHECKING:
    from pipeline.drafters.config import DrafterConfig
    from pipeline.target.size import TargetSize
    from pipeline.target.spec import TargetSpec

# `baseline` decodes without the drafter, and is otherwise started as `serve` is, so that the two can be compared.
Use = Literal["capture", "answer", "baseline", "serve"]
MIB = 2**20
CONTEXT_BYTES = 600 * MIB  # CUDA's own, for a process
NCCL_BYTES = 1024 * MIB
LOADED = 1.03  # what weights take once they are loaded, with padding and tables of positions
IMAGE_SHARE = 0.05  # of a card, for a vision tower's activations
CHUNKS = (8192, 4096, 2048)  # the tokens of a prefill pass, from the fastest to the smallest
SPARE_TOKENS = 512  # beyond a request's own: an engine's margins, its pages and a drafter's block
USUAL_TOKENS = 1024  # the room that is kept for each running request
SHARED_REQUESTS = 16  # that are captured at once beside a trainer
SERVED_CONTEXT_SHARE = 1 / 3  # of a server's cache, which is kept for long requests whatever we have trained on
# The least and the most that an option may be. One that is no number has None.
Bounds = tuple[float, float] | None
A_SHARE, A_COUNT, A_COUNT_OR_OFF, AN_AMOUNT = (0.01, 1), (1, math.inf), (-1, math.inf), (0, math.inf)


@dataclass(frozen=True, kw_only=True)
class Demand:
    use: Use
    target: TargetSpec
    size: TargetSize
    card_bytes: float
    requests: int  # wanted at once
    longest: int  # the tokens of a request with its answer
    itemsize: int = 2
    ways: int = 1
    options: dict[str, Any] = field(default_factory=dict)  # the user's
    drafter: DrafterConfig | None = None  # that is captured for, or served
    drafter_parameters: int = 0
    beside_trainer: bool = False  # as only an engine that captures ever is

    def given(self, counted: dict[str, Bounds]) -> dict[str, Any]:
        """Return those of these options that the user has set."""
        given = {name: self.options[name] for name in counted if self.options.get(name) is not None}
        for name, value in given.items():
            if bounds := counted[name]:
                least, most = bounds
                require(
                    type(value) in (int, float) and least <= value <= most,
                    f"target.options.{name} is {value!r}. It should be a plain number, "
                    + (f"from {least} to {most}." if most < math.inf else f"at least {least}."),
                )
        return given

    @property
    def served(self) -> DrafterConfig | None:
        return self.drafter if self.use == "serve" else None

    @property
    def vision_bytes(self) -> float:
        return 0 if self.options.get("language_model_only") else self.size.vision_bytes

    @property
    def target_bytes(self) -> float:
        """Over all GPUs, without any vision tower."""
        stored = self.size.weight_bytes - self.size.vision_bytes
        if self.target.quantisation:
            return stored
        tables = 2 * self.target.vocab_size * self.target.hidden_size * self.itemsize
        plain = stored * self.itemsize / 2
        return min(plain, (plain + tables) / 2) if self.options.get("quantization") else plain

    @property
    def weight_bytes(self) -> float:
        """With the drafter, of which only the layers are split."""
        own = self.target_bytes / self.ways + self.vision_bytes
        own -= min(own, (self.options.get("cpu_offload_gb") or 0) * 2**30)
        if drafter := self.served:
            attention = 2 * drafter.head_dim * (drafter.num_attention_heads + drafter.num_key_value_heads)
            layers = len(drafter.layer_types) * drafter.hidden_size * (attention + 3 * drafter.intermediate_size)
            own += self.itemsize * (self.drafter_parameters - layers + layers / self.ways)
        return LOADED * own

    @property
    def process_bytes(self) -> float:
        return CONTEXT_BYTES + (NCCL_BYTES if self.ways > 1 else 0)

    @property
    def cache_itemsize(self) -> int:
        return 1 if "fp8" in str(self.options.get("kv_cache_dtype")) else self.itemsize

    @property
    def drafter_layer_bytes(self) -> int:
        """What one layer of a served drafter keeps of a token."""
        if (drafter := self.served) is None:
            return 0
        return max(1, drafter.num_key_value_heads // self.ways) * 2 * drafter.head_dim * self.itemsize

    @property
    def drafter_layers(self) -> int:
        return len(self.served.layer_types) if self.served else 0

    @property
    def captured_bytes(self) -> int:
        """A token's taps and final state."""
        if self.drafter is None or self.use not in ("capture", "serve"):
            return 0
        return (len(self.drafter.taps) + 1) * self.target.hidden_size * self.itemsize

    @property
    def activation_bytes(self) -> float:
        """For each token of a pass."""
        target = self.target
        width = max(target.intermediate_size, 4 * target.hidden_size)
        return self.itemsize * (12 * target.hidden_size + 3 * width / self.ways) + 2 * self.captured_bytes

    @property
    def logit_bytes(self) -> int:
        """For each running request: its logits in fp32, and the copies that sampling makes."""
        return 3 * 4 * self.target.vocab_size * (self.served.proposals + 1 if self.served else 1)

    def chunks(self, option: str) -> tuple[int, ...]:
        """Return the sizes to try for a prefill pass. An engine that is told not to cut prompts takes them whole."""
        if given := self.options.get(option):
            return (given if given > 0 else max(self.longest, 2 * CHUNKS[0]),)
        return CHUNKS[-1:] if self.beside_trainer else CHUNKS

    def wanted(self, option: str, by_a_server: int) -> int:
        """A server is not held to the few requests that we measure with."""
        if self.beside_trainer:
            return self.options.get(option) or min(self.requests, SHARED_REQUESTS)
        return self.options.get(option) or max(self.requests, by_a_server if self.use in ("baseline", "serve") else 1)

    def slots(self, wanted: int, room: float, request_bytes: float, token_bytes: float) -> int:
        """Return how many requests to set memory aside for, out of the room that they share with their tokens."""
        slots = room / (request_bytes + min(self.longest, USUAL_TOKENS) * token_bytes)
        kept = (self.longest + SPARE_TOKENS) * token_bytes
        if self.use == "serve":
            kept = max(kept, min(SERVED_CONTEXT_SHARE * room, self.target.max_position_embeddings * token_bytes))
        if request_bytes and room - kept >= request_bytes:
            slots = min(slots, (room - kept) / request_bytes)
        return max(1, min(wanted, int(slots)))


@dataclass(frozen=True, kw_only=True)
class Budget:
    arguments: dict[str, Any]  # by the engine's own names, with those of the user's options that were counted
    least_bytes: float  # with which it runs the longest request. Beside a trainer, it takes no more.
    requests: int  # that it has slots for
    tokens: int  # that its cache holds
    longest: int  # the tokens that one request may have

    def running(self, tokens_each: float) -> int:
        return max(1, min(self.requests, int(self.tokens / tokens_each)))

    def holds(self, demand: Demand) -> bool:
        return self.least_bytes <= demand.card_bytes and self.longest >= demand.longest


def best(budgets: list[Budget], demand: Demand) -> Budget:
    """Return the first that runs the most requests, or else the last, which needs the least."""
    fitting = [budget for budget in budgets if budget.holds(demand)]
    return max(fitting, key=lambda budget: budget.requests, default=budgets[-1])


def shortfall(title: str, budget: Budget, demand: Demand) -> str | None:
    """Say why the engine could not do this, if it could not."""
    if budget.holds(demand):
        return None
    doing = {"capture": "To capture", "serve": "With the drafter"}.get(demand.use, "To answer")
    if budget.least_bytes <= demand.card_bytes:
        return f"target.options leave {title} room for {budget.longest:,} tokens, and a sample has {demand.longest:,}."
    where = f" on each of {demand.ways} GPUs" if demand.ways > 1 else ""
    return (
        f"{doing}, {title} needs {budget.least_bytes / 1e9:,.1f} GB{where}, of which {demand.weight_bytes / 1e9:,.1f} "
        f"are weights, for a sample of {demand.longest:,} tokens. A GPU has {demand.card_bytes / 1e9:,.1f} GB."
    )


def decoder_budget(demand: Demand, weight_bytes: float) -> Budget:
    """Our own decoder runs all that it is asked to, and every lane of its cache is as long as the longest."""
    from pipeline.attention.cache import GROWTH, MASKED_QUERIES
    from pipeline.decoding.decoder import PREFILL_TOKENS
    from pipeline.target.model import MASKED_TOKENS

    target = demand.target
    cache = target.cache
    lanes = 1 if demand.use == "capture" else demand.requests
    token: float = cache.numbers() * demand.itemsize
    token += token / target.depth  # a layer is copied as it grows
    token += demand.drafter_layers * demand.drafter_layer_bytes
    states = cache.state_bytes * (2 if demand.served else 1)  # and a copy to go back to
    lane = GROWTH * demand.longest * token + states + demand.logit_bytes
    # A prompt is one pass. A window needs a mask, with a row for each head that shares a key, and again as numbers.
    group = target.num_attention_heads // max(1, target.num_key_value_heads)
    queries = min(demand.longest, MASKED_TOKENS if demand.use == "capture" else MASKED_QUERIES)
    mask = group * queries * demand.longest * (1 + demand.itemsize) if cache.window else 0
    prefill = min(lanes * demand.longest, max(demand.longest, PREFILL_TOKENS)) * demand.activation_bytes + mask
    least = weight_bytes + lanes * lane + prefill
    return Budget(
        arguments={}, least_bytes=least, requests=lanes, tokens=lanes * demand.longest, longest=demand.longest
    )
