"""What the target remembers between rounds, and how it forgets rejected proposals."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from pipeline.attention.cache import CacheStep, KVCache
from pipeline.attention.rule import AttentionRule
from pipeline.blocks import upload
from pipeline.errors import UserError, first_line
from pipeline.target.model import Pass, TargetModel
from pipeline.target.probe import TOLERANCE, logit_error, probe_tokens

SHARED_ATTENTION = "blockdraft_cached"
PROBE_BLOCK = 4
PROBE_ACCEPTED = (1, 4, 2, 1)  # how much of each block stays
States = tuple[Tensor, Tensor]  # features [B, R, taps, H] and final hidden states [B, R, H]


class TargetCache(Protocol):
    def extend(self, tokens: Tensor, first_lane: int, starts: list[int], taps: Sequence[int]) -> States:
        """Run new tokens [B, R] in B neighbouring lanes. Each lane first forgets everything from its start on."""

    def move(self, source: int, destination: int) -> None: ...


CacheMaker = Callable[[int, int], TargetCache]  # from the most lanes, and the length that they start with


class SharedCache:
    """Our own keys and values, for a target whose layers are all plain attention. One pass serves the whole batch."""

    def __init__(self, target: TargetModel, lanes: int, length: int) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(SHARED_ATTENTION, self._attend)
        self._target = target
        self._windows = _plain_windows(target)
        self._cache = KVCache(lanes, length)

    def extend(self, tokens: Tensor, first_lane: int, starts: list[int], taps: Sequence[int]) -> States:
        step = CacheStep(self._cache, first_lane, np.array(starts), tokens.shape[1], self._target.device)
        windows: list[int | None] = []
        config = self._target.decoder.config
        usual = config._attn_implementation
        config._attn_implementation = SHARED_ATTENTION
        try:
            options = {"position_ids": step.positions, "cache_step": step, "seen_windows": windows}
            done = self._target.run(tokens, taps, use_cache=False, **options)
        finally:
            config._attn_implementation = usual
        if windows != self._windows:  # a short probe could not tell a window that the model applies by its mask
            raise NotImplementedError("the layers do not attend as the config says")
        return done.features, done.final_hidden

    def move(self, source: int, destination: int) -> None:
        self._cache.move(source, destination)

    @staticmethod
    def _attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
    ) -> tuple[Tensor, None]:
        extra = [name for name, given in options.items() if isinstance(given, Tensor) and name != "position_ids"]
        if extra or mask is not None or key.shape != value.shape:
            raise NotImplementedError("this attention has sinks, a bias or a mask of its own, or latent values")
        window = options.get("sliding_window")
        options["seen_windows"].append(window)
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        rule = AttentionRule(causal=True, window=window)
        scale = options.get("scaling")
        cap = options.get("softcap")
        return options["cache_step"].attend(module.layer_idx, rule, query, key, value, scale, cap), None


def _plain_windows(target: TargetModel) -> list[int | None]:
    from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

    layers = DynamicCache(config=target.decoder.config).layers
    if any(type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers):
        raise NotImplementedError("some layers keep more than keys and values")
    return [getattr(layer, "sliding_window", None) for layer in layers]


@dataclass
class _Lane:
    tokens: list[int] = field(default_factory=list)  # those that the cache has seen
    cache: Any = None
    saved: Any = None  # a copy of the cache from before the last block
    saved_length: int = 0


class OwnCache:
    """The model's own cache for each sequence. Where it cannot be cropped, it is restored and the rest replayed."""

    def __init__(self, target: TargetModel, lanes: int, length: int, stepwise: bool = False) -> None:
        self._target = target
        self._stepwise = stepwise  # some recurrent layers go on from their state only one token at a time
        self._name = "cache_params" if "cache_params" in target.arguments else "past_key_values"
        self._lanes = [_Lane() for _ in range(lanes)]

    def extend(self, tokens: Tensor, first_lane: int, starts: list[int], taps: Sequence[int]) -> States:
        passes = []
        for number, (own, start) in enumerate(zip(tokens.tolist(), starts, strict=True), first_lane):
            if start == 0:
                self._lanes[number] = _Lane()
            lane = self._lanes[number]
            self._rewind(lane, start)
            if start and len(own) > 1 and not _can_crop(lane.cache):
                lane.saved = _copied(lane.cache)
                lane.saved_length = start
            passes.append(self._advance(lane, own, taps))
        return torch.cat([one[0] for one in passes]), torch.cat([one[1] for one in passes])

    def move(self, source: int, destination: int) -> None:
        self._lanes[destination] = self._lanes[source]
        self._lanes[source] = _Lane()

    def _rewind(self, lane: _Lane, length: int) -> None:
        rejected = len(lane.tokens) - length
        if rejected and _can_crop(lane.cache):
            lane.cache.crop(-rejected)
            del lane.tokens[length:]
        elif rejected:
            accepted = lane.tokens[lane.saved_length : length]
            lane.cache = lane.saved
            del lane.tokens[lane.saved_length :]
            self._advance(lane, accepted, ())

    def _advance(self, lane: _Lane, tokens: list[int], taps: Sequence[int]) -> States:
        pieces = [[token] for token in tokens] if self._stepwise and lane.tokens else [tokens]
        passes: list[Pass] = []
        for piece in pieces:
            options = {self._name: lane.cache}
            if "position_ids" in self._target.arguments:
                start = len(lane.tokens)
                options["position_ids"] = torch.arange(start, start + len(piece), device=self._target.device)[None]
            ids = torch.tensor([piece], device=self._target.device)
            passes.append(self._target.run(ids, taps, use_cache=True, **options))
            lane.cache = passes[-1].output[self._name]
            lane.tokens += piece
        return torch.cat([one.features for one in passes], 1), torch.cat([one.final_hidden for one in passes], 1)


def _can_crop(cache: Any) -> bool:
    from transformers.cache_utils import DynamicCache, DynamicIndexedLayer, DynamicLayer

    keeps_every_token = (DynamicLayer, DynamicIndexedLayer)
    return type(cache) is DynamicCache and all(type(layer) in keeps_every_token for layer in cache.layers)


def _copied(cache: Any) -> Any:
    """Copy the cache, but share its keys and values: they are large, and a layer replaces them as it grows."""
    stored = [getattr(layer, name, None) for layer in getattr(cache, "layers", ()) for name in ("keys", "values")]
    return copy.deepcopy(cache, {id(tensor): tensor for tensor in stored if tensor is not None})


class NoCache:
    """Run the whole sequence in every round, for a model that keeps its state out of our reach."""

    def __init__(self, target: TargetModel, lanes: int, length: int) -> None:
        self._target = target
        self._tokens: list[list[int]] = [[] for _ in range(lanes)]

    def extend(self, tokens: Tensor, first_lane: int, starts: list[int], taps: Sequence[int]) -> States:
        features = []
        final_hidden = []
        for lane, (own, start) in enumerate(zip(tokens.tolist(), starts, strict=True), first_lane):
            self._tokens[lane] = self._tokens[lane][:start] + own
            whole = self._target.capture(np.array(self._tokens[lane]), taps)
            features.append(whole[0][start:])
            final_hidden.append(whole[1][start:])
        return torch.stack(features), torch.stack(final_hidden)

    def move(self, source: int, destination: int) -> None:
        self._tokens[destination] = self._tokens[source]


def choose_cache(target: TargetModel) -> CacheMaker:
    """Return the quickest kind that gives the target's own logits while proposals are accepted and rejected."""
    makers: list[CacheMaker] = [
        partial(SharedCache, target),
        partial(OwnCache, target),
        partial(OwnCache, target, stepwise=True),
        partial(NoCache, target),
    ]
    ids = probe_tokens(target.spec)
    expected = target.own_logits(ids)
    for make in makers:
        try:
            error = _probe_error(target, make(1, len(ids) + PROBE_BLOCK), ids.tolist(), expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # whatever the model's code makes of a cache that it does not expect
            problem = first_line(failure)
            continue
        if error < TOLERANCE[target.vocabulary.head.dtype]:
            return make
        problem = f"its logits differ from the target's own by {error:.1%}"
    raise UserError(
        f"blockdraft cannot reproduce this {target.spec.model_type} target's decoding ({problem}). "
        "Use a family listed in docs/targets.md."
    )


def _probe_error(target: TargetModel, cache: TargetCache, ids: list[int], expected: Tensor) -> float:
    def logits_after(tokens: list[int], start: int) -> Tensor:
        _, final_hidden = cache.extend(upload(np.array([tokens]), target.device), 0, [start], ())
        return target.vocabulary.teacher_logits(final_hidden[0])

    first = start = len(ids) - sum(PROBE_ACCEPTED) - 1
    logits_after(ids[:start], 0)
    logits = []
    for accepted in PROBE_ACCEPTED:
        rejected = ids[: PROBE_BLOCK - accepted]
        logits.append(logits_after(ids[start : start + accepted] + rejected, start)[:accepted])
        start += accepted
    logits.append(logits_after(ids[start:], start))
    return logit_error(torch.cat(logits), expected[first:])
