"""The plugin inside SGLang's scheduler, which copies hidden states into the target worker's capture buffers.

SGLang imports this module in every process on a machine where blockdraft is installed. Keep its imports light.
"""

import os
from typing import Any

from actors.engines.destinations import MARK, OWNER, open_destination


def install() -> None:
    """Hook into the scheduler. This is the entry point in the group sglang.srt.plugins."""
    if OWNER not in os.environ:
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.model_executor.model_runner.ModelRunner.forward", _after_forward, HookType.AFTER)


def _after_forward(result: Any, runner: Any, forward_batch: Any, *arguments: Any, **options: Any) -> None:
    """Copy the kept rows in this chunk of each of our requests out, before the next forward pass reuses the tensors."""
    from sglang.srt.runtime_context import get_parallel

    output = result.logits_output
    batch = forward_batch
    if get_parallel().attn_tp_rank != 0 or not batch.forward_mode.is_extend() or not batch.rids:
        return
    start = 0
    for name, done, length in zip(batch.rids, batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=False):
        if name.startswith(MARK) and output.last_hidden_states is not None:
            buffer, first_row, spans = open_destination(name)
            source = slice(start, start + length)
            buffer.write_kept(first_row, spans, done, output.hidden_states[source], output.last_hidden_states[source])
        start += length
