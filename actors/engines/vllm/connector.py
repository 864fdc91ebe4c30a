"""Inside vLLM's workers: copy each finished request's hidden states into the target worker's capture buffer.

vLLM's method `extract_hidden_states` keeps them in a cache of their own, and leaves the rest to a connector.
"""

from typing import Any, ClassVar

import torch
from torch import nn
from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import ExampleHiddenStatesConnector

from actors.engines.destinations import MARK, open_destination

FINAL_NORMS = ("norm", "norm_f", "final_layernorm", "final_norm", "ln_f")


class _Copied:
    """Stands where the stock connector keeps the CUDA event of a copy under way."""

    def query(self) -> bool:
        return True


class BufferConnector(ExampleHiddenStatesConnector):
    """The stock connector's bookkeeping. A request's destination travels in the place of its file's name."""

    final_norm: ClassVar[nn.Module]

    @torch.no_grad()
    def _submit_async_write(self, pending: Any) -> None:
        if not self._is_tp_rank_zero:
            return
        if pending.filename.startswith(MARK):
            buffer, first_token = open_destination(pending.filename)
            states = self._kv_cache[pending.block_ids].transpose(1, 2).flatten(0, 1)[: len(pending.token_ids)]
            # The last slice comes before the final norm. Some norms return a residual too.
            normed = self.final_norm(states[:, -1].contiguous())
            buffer.write(first_token, states[:, :-1], normed[0] if isinstance(normed, tuple) else normed)
        self._req_copy_events[pending.req_id] = _Copied()


class WorkerExtension:
    """vLLM mixes this into its workers, which unlike a connector can reach the model."""

    def lend_final_norm(self: Any) -> bool:
        model = self.get_model()
        text_model = model.get_language_model() if hasattr(model, "get_language_model") else model
        norms = [
            module
            for name, module in text_model.named_modules()
            if name.rpartition(".")[2] in FINAL_NORMS and name.count(".") <= 1
        ]
        if norms:
            BufferConnector.final_norm = norms[0]
        return bool(norms)
