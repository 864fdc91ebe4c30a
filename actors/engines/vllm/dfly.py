"""DFly under vLLM's method `dflash`, whose blocks it shares.

That method carries one context for all layers, and takes the best token of each slot at once. So each layer's context
waits in a buffer of ours, and the logits come back already corrected by the best token of the slot before.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3ForCausalLM, DFlashQwen3Model

from pipeline.drafters.dfly_parts import STORED_NAMES, CorrectionOfLogits, HiddenCorrection, mix_taps


def first_mixed_row(context_states: Tensor, mixed_rows: int) -> int:
    """Return where these rows begin among those that `combine_hidden_states` was given.

    vLLM may pass on only the later rows of its buffer. 0.32 has all rows combined even so, and 0.36 only those.
    """
    first = int(context_states.storage_offset()) // context_states.stride(0)
    return first if first + len(context_states) <= mixed_rows else 0


class DFlyModel(DFlashQwen3Model):
    def __init__(self, *, vllm_config: Any, start_layer_id: int = 0, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, start_layer_id=start_layer_id, prefix=prefix)
        config = self.config
        scheduler = vllm_config.scheduler_config
        self.layer_fusion_weights = nn.Parameter(torch.empty(config.num_hidden_layers, len(config.target_layer_ids)))
        self.hidden_correction = HiddenCorrection(config) if config.enable_hidden_correction else None
        tokens = scheduler.max_num_batched_tokens + scheduler.max_num_seqs * (config.block_size + 1)
        self.mixtures = torch.zeros(tokens, config.num_hidden_layers, config.hidden_size)
        self.mixed_rows = 0

    def _project_context_kv(
        self, context_states: Tensor, num_ctx: int, num_layers: int, num_kv_heads: int, head_dim: int
    ) -> tuple[Tensor, Tensor]:
        first = first_mixed_row(context_states, self.mixed_rows)
        contexts = context_states[:, None] + self.mixtures[first : first + num_ctx]
        contexts = F.rms_norm(contexts, contexts.shape[-1:], self._hidden_norm_weight, self._rms_norm_eps)
        weights = self._fused_kv_weight.unflatten(0, (num_layers, -1))
        both = torch.bmm(contexts.transpose(0, 1), weights.mT).unflatten(-1, (2, num_kv_heads, head_dim))
        keys, values = both.unbind(2)
        return keys.contiguous(), values.contiguous()


class DFlyForCausalLM(DFlashQwen3ForCausalLM):
    model_cls = DFlyModel

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._proposals = vllm_config.speculative_config.num_speculative_tokens
        self._anchor_ids = torch.zeros(vllm_config.scheduler_config.max_num_seqs, dtype=torch.long)
        self._of_logits: CorrectionOfLogits | None = None

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        here = {stored: ours for ours, stored in STORED_NAMES.items()}
        others = []
        correction = {}
        for name, tensor in weights:
            module, dot, rest = name.partition(".")
            if module == "hidden_correction":  # vLLM would take its projections for those of an MLP, and stack them
                correction[rest] = tensor
            else:
                others.append((here.get(module, module) + dot + rest, tensor))
        super().load_weights(others)
        if self.model.hidden_correction is not None:
            self.model.hidden_correction.load_state_dict(correction)

    def combine_hidden_states(self, hidden_states: Tensor) -> Tensor:
        taps = hidden_states.unflatten(-1, (-1, self.config.hidden_size))
        self.model.mixtures[: len(taps)] = mix_taps(self.model.layer_fusion_weights, taps)
        self.model.mixed_rows = len(taps)
        return super().combine_hidden_states(hidden_states)

    def forward(self, input_ids: Tensor, positions: Tensor, inputs_embeds: Tensor | None = None) -> Tensor:
        anchor_ids = input_ids[:: self._proposals + 1][: len(self._anchor_ids)]
        self._anchor_ids[: len(anchor_ids)] = anchor_ids
        return super().forward(input_ids, positions, inputs_embeds)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        correction = self.model.hidden_correction
        if correction is None:
            return super().compute_logits(hidden_states)
        head = partial(self.logits_processor, self.lm_head)
        if self._of_logits is None:  # at the warm-up, which precedes the capture of any CUDA graph
            self._of_logits = CorrectionOfLogits(correction, head)

        hidden = hidden_states.unflatten(0, (-1, self._proposals))
        logits = head(hidden_states).unflatten(0, (-1, self._proposals))
        offsets = self.draft_id_to_target_id  # with a smaller vocabulary
        previous = self._anchor_ids[: len(hidden)]
        for slot in range(self._proposals):
            logits[:, slot] += self._of_logits(hidden[:, slot], self.model.embed_tokens(previous))
            best = logits[:, slot].argmax(-1)
            previous = best if offsets is None else best + offsets[best]

        logits = logits.flatten(0, 1)
        if offsets is None:
            return logits
        kept = offsets + torch.arange(len(offsets), device=offsets.device)
        return logits.new_full((len(logits), self.config.vocab_size), -torch.inf).index_copy_(1, kept, logits)
