"""The network that all drafters share, and the hooks by which they differ."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipeline.attention.cache import CacheStep
from pipeline.attention.flex import flex_block_attention
from pipeline.attention.rule import Attend, AttentionRule
from pipeline.attention.sdpa import sdpa_attention
from pipeline.blocks import MicroBatch, upload
from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.layers import Layer, Mix
from pipeline.drafters.rotary import Rotary, Rotation
from pipeline.losses.head import HeadInput, HeadOutput
from pipeline.target.cpu_products import Product, speed_up_products
from pipeline.target.vocabulary import Vocabulary

AttentionPath = Callable[[AttentionRule, MicroBatch, int, torch.device], Attend]
HeadInputs = Callable[[Tensor, Tensor, Vocabulary], HeadInput]
INITIAL_DEVIATION = 0.02


@dataclass(frozen=True)
class Slots:
    """What a drafter's own loss may read, all [A, K, ...]."""

    hidden: Tensor
    previous: Tensor
    labels: Tensor
    head: HeadOutput


class Drafter(nn.Module):
    """A subclass names its config type, and is chosen for configs of exactly that type."""

    config_type: ClassVar[type[DrafterConfig]]
    own_terms: ClassVar[tuple[str, ...]] = ()  # the keys of `own_losses`
    kept_tokens: Tensor | None  # [N], ascending, in a drafter with a smaller vocabulary
    kept_head: Tensor | None  # [N, H], their rows of the target's head

    def __init__(self, config: DrafterConfig, make_layer: Callable[[], Layer] | None = None) -> None:
        super().__init__()
        self.config = config
        self.recompute_layers = False  # activation checkpointing
        self._outside_graphs: Callable[[Mix], Mix] = lambda mix: mix
        self.candidates = 0  # how many of each slot's best tokens `own_losses` needs from the head
        self.register_buffer("kept_tokens", None, persistent=False)
        self.register_buffer("kept_head", None, persistent=False)
        self.rotary = Rotary(config)
        self.fc = nn.Linear(len(config.taps) * config.hidden_size, config.hidden_size, bias=False)
        self.hidden_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.layers = nn.ModuleList(make_layer() if make_layer else Layer(config) for _ in config.layer_types)
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def initialise(self) -> None:
        """Set the weights for a run from scratch."""
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=INITIAL_DEVIATION)

    def inherit(self, other: "Drafter") -> None:
        """Take over the weights of a drafter of this kind, or of a bare backbone. Added parts stay as initialised."""
        self.load_state_dict({**self.state_dict(), **other.state_dict()})

    @torch.no_grad()
    def read_only(self, taps: Sequence[int]) -> None:
        """Make each layer's context that of its own tap. Here the layers share one context, which is their mean."""
        shares = torch.tensor([[taps.count(tap) / len(taps) for tap in self.config.taps]])
        self.fc.weight.copy_(torch.kron(shares, torch.eye(self.config.hidden_size)))

    def keep_tokens(self, ids: Tensor, vocabulary: Vocabulary) -> None:
        """Propose only these tokens from now on. Such a drafter is served, and no longer trained."""
        self.kept_tokens = ids
        self.kept_head = vocabulary.head[ids]

    @property
    def draft_vocabulary(self) -> int | None:
        return None if self.kept_tokens is None else len(self.kept_tokens)

    def tune(self, recompute_layers: bool, compile_modules: bool) -> None:
        """Trade time for memory, and compile time for step time. Neither changes what is computed."""
        self.recompute_layers = recompute_layers
        if not compile_modules:
            speed_up_products(self, frozen=False)
            return
        # With the number of blocks and tokens dynamic, each part compiles once. Attention stays outside these graphs.
        for layer in self.layers:
            layer.compile(dynamic=True)
        for name in ("context_keys", "head_input"):
            setattr(self, name, torch.compile(getattr(self, name), dynamic=True))
        self._outside_graphs = torch.compiler.disable

    def contexts(self, features: Tensor) -> list[Tensor]:
        """Turn features [..., taps, H] into each layer's context [..., H]."""
        return [self.hidden_norm(self.fc(features.flatten(-2)))] * len(self.layers)

    def head_input(self, hidden: Tensor, previous: Tensor, vocabulary: Vocabulary) -> HeadInput:
        """Return what the head turns into logits, given each slot's hidden state [..., H] and previous token [...]."""
        return HeadInput(hidden)

    def served_head_input(self, head: Product) -> HeadInputs:
        """Return a `head_input` that gives the same logits with this head, more cheaply once the weights are fixed."""
        return self.head_input

    def own_losses(self, slots: Slots) -> dict[str, Tensor]:
        """Return losses [A, K] that stay on in every stage."""
        return {}

    def rerank(self, logits: Tensor, hidden: Tensor, previous: Tensor) -> Tensor:
        """Turn the head's logits [..., V] into the scores that a proposal is drawn from."""
        return logits

    def confidence(self, hidden: Tensor, previous: Tensor) -> Tensor | None:
        """Return the logit [...] of each proposal being accepted, for drafters that predict it."""
        return None

    def embed(self, ids: Tensor, vocabulary: Vocabulary) -> Tensor:
        return vocabulary.embed(ids, scaled=self.config.scales_embedding)

    def scores(self, hidden: Tensor, previous: Tensor, vocabulary: Vocabulary) -> Tensor:
        """Return the scores [..., V] to draw proposals from."""
        return self.rerank(self.head_input(hidden, previous, vocabulary).logits(vocabulary), hidden, previous)

    def forward(
        self, batch: MicroBatch, features: Tensor, vocabulary: Vocabulary, path: AttentionPath | None = None
    ) -> Tensor:
        """Run all blocks of a micro-batch: features [T, taps, H] -> the proposals' hidden states [A, K, H]."""
        device = features.device
        config = self.config
        path = path or (sdpa_attention if device.type == "cpu" else flex_block_attention)
        attend = {rule: path(rule, batch, config.block_size, device) for rule in set(config.rules)}
        positions = batch.positions
        contexts = self.context_keys(features, self.rotary(upload(positions, device), features))
        mixes: list[Mix] = [
            self._outside_graphs(partial(_with_context, attend[rule], *context))
            for rule, context in zip(config.rules, contexts, strict=True)
        ]
        anchor_positions = upload(positions[batch.anchors], device)
        block_positions = anchor_positions[:, None] + torch.arange(config.block_size, device=device)
        return self._run_blocks(upload(batch.input_ids[batch.anchors], device), block_positions, mixes, vocabulary)

    def remember(self, features: Tensor, step: CacheStep) -> None:
        """Add the features [B, n, taps, H] of newly verified tokens to the cached context."""
        for index, (key, value) in enumerate(self.context_keys(features, self.rotary(step.positions, features))):
            step.write(index, key, value)

    def draft(self, anchor_ids: Tensor, step: CacheStep, vocabulary: Vocabulary) -> Tensor:
        """Run one block for each cached sequence: anchor tokens [B] -> hidden states [B, K, H]."""
        mixes = [partial(step.attend, index, rule) for index, rule in enumerate(self.config.rules)]
        return self._run_blocks(anchor_ids, step.positions, mixes, vocabulary)

    def context_keys(self, features: Tensor, rotation: Rotation) -> list[tuple[Tensor, Tensor]]:
        """Return each layer's keys and values for these features."""
        attentions = (layer.get_submodule("self_attn") for layer in self.layers)
        return [
            attention.key_value(context, rotation)  # type: ignore[operator]
            for attention, context in zip(attentions, self.contexts(features), strict=True)
        ]

    def _run_blocks(
        self, anchor_ids: Tensor, positions: Tensor, mixes: Sequence[Mix], vocabulary: Vocabulary
    ) -> Tensor:
        config = self.config
        x = self.embed(F.pad(anchor_ids[:, None], (0, config.block_size - 1), value=config.mask_token_id), vocabulary)
        rotation = self.rotary(positions, x)
        for layer, mix in zip(self.layers, mixes, strict=True):
            if self.recompute_layers:
                x = checkpoint(layer, x, rotation, mix, use_reentrant=False, preserve_rng_state=False)
            else:
                x = layer(x, rotation, mix)
        return self.norm(x[:, -config.proposals :])


def _with_context(attend: Attend, context_key: Tensor, context_value: Tensor, *block: Tensor) -> Tensor:
    query, key, value = block
    return attend(query, key, value, context_key, context_value)
