"""The whole target in Transformers: one pass for capture, cached passes for decoding."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.attention.cache import CacheStep, KVCache, without_cudnn
from pipeline.attention.rule import AttentionRule
from pipeline.blocks import Ints, upload
from pipeline.errors import UserError, first_line, require
from pipeline.target.probe import check_logits, probe_tokens
from pipeline.target.spec import TargetSpec
from pipeline.target.vocabulary import Vocabulary

CACHED_ATTENTION = "blockdraft_cached"
CACHED_PROBE_TOKENS = 8  # decoded one at a time


def _cached_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    cache_step: CacheStep,
    **options: Any,
) -> tuple[Tensor, None]:
    rule = AttentionRule(causal=True, window=options.get("sliding_window"))
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    scale = options.get("scaling")
    cap = options.get("softcap")
    return cache_step.attend(module.layer_idx, rule, query, key, value, scale, cap), None


class TargetModel:
    def __init__(self, spec: TargetSpec, device: torch.device, dtype: torch.dtype) -> None:
        from transformers import AttentionInterface, AutoModelForCausalLM

        self.spec = spec
        self.device = device
        try:
            model, report = AutoModelForCausalLM.from_pretrained(
                spec.folder(), dtype=dtype, trust_remote_code=spec.trust_remote_code, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(
                f"target.path: {spec.path} cannot be loaded ({first_line(error)}). Check its files."
            ) from error
        missing = sorted(report["missing_keys"])
        require(not missing, f"{spec.path} lacks {len(missing)} weights, such as {missing[:2]}. Save the whole model.")
        self._model = model.to(device).eval().requires_grad_(False)
        self._decoder = model.get_decoder()
        if getattr(self._decoder.config, "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # SDPA would leave the cap out without a word
        self.vocabulary = Vocabulary.of(spec, model.get_input_embeddings().weight, model.get_output_embeddings().weight)
        AttentionInterface.register(CACHED_ATTENTION, _cached_attention)

    def capture(self, input_ids: Ints, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Run one unpadded sample [T], and return features [T, taps, H] and final hidden states [T, H]."""
        features, final_hidden = self._run(upload(input_ids, self.device)[None], taps)
        return features[0], final_hidden[0]

    @torch.no_grad()
    @without_cudnn()
    def own_logits(self, input_ids: Ints) -> Tensor:
        """Return [T, V], by the model's own forward pass."""
        return self._model(upload(input_ids, self.device)[None], use_cache=False).logits[0]

    def extend(self, input_ids: Tensor, step: CacheStep, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Run new tokens [B, R] on top of the cache, and return features [B, R, taps, H] and final states."""
        with self._attention(CACHED_ATTENTION):
            return self._run(input_ids, taps, position_ids=step.positions, cache_step=step)

    def check_cached_decoding(self) -> None:
        """Refuse a target whose state is more than keys and values, such as one with recurrent layers."""
        ids = probe_tokens(self.spec)
        cache = KVCache(1, len(ids))
        prompt_length = len(ids) - CACHED_PROBE_TOKENS
        states = []
        for start, stop in pairwise([0, *range(prompt_length, len(ids) + 1)]):
            step = CacheStep(cache, 0, np.array([start]), stop - start, self.device)
            _, final_hidden = self.extend(upload(ids[start:stop], self.device)[None], step, ())
            states.append(final_hidden[0])
        logits = self.vocabulary.teacher_logits(torch.cat(states[1:]))
        what = f"Cached decoding of this {self.spec.model_type} target"
        check_logits(logits, self.own_logits(ids)[prompt_length:], logits.dtype, what)

    @contextmanager
    def _attention(self, name: str) -> Iterator[None]:
        config = self._decoder.config
        usual = config._attn_implementation
        config._attn_implementation = name
        try:
            yield
        finally:
            config._attn_implementation = usual

    @torch.no_grad()
    @without_cudnn()
    def _run(self, input_ids: Tensor, taps: Sequence[int], **options: Any) -> tuple[Tensor, Tensor]:
        tapped: list[Tensor] = []

        def keep(layer: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
            tapped.append(output if isinstance(output, Tensor) else output[0])

        with ExitStack() as hooks:
            for tap in taps:
                hooks.enter_context(self._decoder.layers[tap].register_forward_hook(keep))
            final_hidden = self._decoder(input_ids=input_ids, use_cache=False, **options).last_hidden_state
        if not tapped:
            return final_hidden.new_empty(*input_ids.shape, 0, final_hidden.shape[-1]), final_hidden
        return torch.stack(tapped, 2), final_hidden
