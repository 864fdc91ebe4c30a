"""DFly on SGLang's DSPARK worker.

The worker adds a bias from the previous token to each slot's logits. The head is linear, so DFly's correction of the
hidden state is such a bias. The worker also leaves it to the model to write context keys, so each layer gets its own.
"""

from collections.abc import Iterable
from typing import Any

import torch
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.models import dspark
from torch import Tensor, nn

from pipeline.drafters.dfly_parts import STORED_NAMES, CorrectionOfLogits, HiddenCorrection, mix_taps


class CorrectionAsBias(dspark.BaseDSparkMarkovHead):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.vocab_size = config.vocab_size
        self.correction = HiddenCorrection(config) if config.enable_hidden_correction else None
        self.target_modules: dict[str, Any] = {}  # a dict, so that they do not become our submodules
        self._of_logits: CorrectionOfLogits | None = None

    def step_logits_dtype(self, base_dtype: torch.dtype) -> torch.dtype:
        return base_dtype

    def step_bias(self, prev_tokens: Tensor, *, hidden_states: Tensor, state: Any) -> tuple[Tensor, Any]:
        if self.correction is None:
            return hidden_states.new_zeros(len(hidden_states), self.vocab_size), state
        if self._of_logits is None:  # at the warm-up, which precedes the capture of any CUDA graph
            self._of_logits = CorrectionOfLogits(self.correction, self._through_head)
        return self._of_logits(hidden_states, self.target_modules["embedding"](prev_tokens)), state

    def _through_head(self, states: Tensor) -> Tensor:
        head = self.target_modules["head"]
        return dspark.gather_and_crop_vocab(dspark.project_through_lm_head(states, head), head)


class Qwen3DFlyModel(dspark.DSparkDraftModel):
    supports_pre_gather_target_hidden_projection = False  # the layers need the taps, not only their projection

    def __init__(self, config: Any, quant_config: Any = None, prefix: str = "") -> None:
        super().__init__(config, quant_config, prefix)
        self.markov_head = CorrectionAsBias(config)
        self.layer_fusion_weights = nn.Parameter(torch.empty(config.num_hidden_layers, self.num_context_features))

    def attach_shared_modules(self, *, embed_tokens: nn.Module, lm_head: nn.Module) -> None:
        super().attach_shared_modules(embed_tokens=embed_tokens, lm_head=lm_head)
        self.markov_head.target_modules.update(embedding=embed_tokens, head=lm_head)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        here = {stored: ours for ours, stored in STORED_NAMES.items()}
        here["hidden_correction"] = "markov_head.correction"
        split = ((name.split("."), tensor) for name, tensor in weights)
        super().load_weights([(".".join([here.get(path[0], path[0]), *path[1:]]), tensor) for path, tensor in split])

    def write_target_hidden_kv(
        self,
        *,
        target_hidden: Tensor,
        pool: Any,
        positions: Tensor,
        cache_loc: Tensor,
        cache_loc_2d: Tensor | None = None,
        commit_lens: Tensor | None = None,
        **unused: Any,
    ) -> None:
        taps = target_hidden.view(len(target_hidden), self.num_context_features, -1)
        contexts = self.fc(target_hidden)[:, None] + mix_taps(self.layer_fusion_weights, taps)
        for layer, context in zip(self.layers, contexts.unbind(1), strict=True):
            attention = layer.self_attn
            paged = layer.self_attn.attn
            key, value = attention.kv_proj_only(self.hidden_norm(context.contiguous()))
            key = attention.apply_k_rope(positions, attention.apply_k_norm(key))
            shape = (-1, attention.num_kv_heads, attention.head_dim)
            entries = (key.reshape(shape), value.reshape(shape), paged.k_scale, paged.v_scale)
            cache = pool.layer_router.layer(paged.layer_id)
            if cache_loc_2d is not None and commit_lens is not None:  # after a verify pass: accepted rows only
                cache.store_prefix(paged, KVWriteLoc(cache_loc_2d, physical=True), commit_lens, *entries)
            else:
                cache.store(paged, KVWriteLoc(cache_loc, physical=True), *entries)


EntryClass = Qwen3DFlyModel
