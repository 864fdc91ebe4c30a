"""Inside vLLM's workers: copy each finished request's kept states into the target worker's capture buffer.

vLLM's method `extract_hidden_states` keeps them in a cache of their own, and leaves the rest to a connector.
"""

from typing import Any, ClassVar

import torch
from torch import nn
from vllm.distributed.kv_transfer.kv_connector.v1.example_hidden_states_connector import ExampleHiddenStatesConnector

from actors.engines.destinations import MARK, open_destination

FINAL_NORMS = ("norm", "norm_f", "final_layernorm", "final_norm", "ln_f")
ROWS_AT_ONCE = 4096  # that are gathered on the device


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
            buffer, row, spans = open_destination(pending.filename)
            cache = self._kv_cache  # [blocks, layers, tokens, H]
            blocks = torch.tensor(pending.block_ids, device=cache.device)
            kept = torch.cat([torch.arange(first, stop, device=cache.device) for first, stop in spans])
            for tokens in kept.split(ROWS_AT_ONCE):
                states = cache[blocks[tokens // cache.shape[2]], :, tokens % cache.shape[2]]
                # The last slice comes before the final norm. Some norms return a residual too.
                normed = self.final_norm(states[:, -1].contiguous())
                buffer.write(row, states[:, :-1], normed[0] if isinstance(normed, tuple) else normed)
                row += len(tokens)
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
