"""The plugin inside SGLang's scheduler, which copies hidden states into the target worker's capture buffers.

SGLang imports this module in every process on a machine where blockdraft is installed. Keep its imports light.
"""

import json
import os
import uuid
from dataclasses import asdict
from typing import Any

from actors.capture_buffer import BufferAddress, CaptureBuffer

OWNER = "BLOCKDRAFT_CAPTURE_OWNER"  # the target worker's process id. Without it, the plugin does nothing.
MARK = "blockdraft:"
KEPT_BUFFERS = 2
_mapped: dict[BufferAddress, CaptureBuffer] = {}  # the most recently used last


def request_id(buffer: CaptureBuffer, first_token: int) -> str:
    """Make an id that carries the place where the request's states go."""
    return MARK + json.dumps([asdict(buffer.address), first_token, uuid.uuid4().hex])


def install() -> None:
    """Hook into the scheduler. This is the entry point in the group sglang.srt.plugins."""
    if OWNER not in os.environ:
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.model_executor.model_runner.ModelRunner.forward", _after_forward, HookType.AFTER)


def _buffer_at(address: BufferAddress) -> CaptureBuffer:
    _mapped[address] = _mapped.pop(address) if address in _mapped else CaptureBuffer(address)
    if len(_mapped) > KEPT_BUFFERS:
        _mapped.pop(next(iter(_mapped))).close()
    return _mapped[address]


def _after_forward(result: Any, runner: Any, forward_batch: Any, *arguments: Any, **options: Any) -> None:
    """Copy this chunk of each of our requests out, before the next forward pass reuses the tensors."""
    from sglang.srt.runtime_context import get_parallel

    output = result.logits_output
    batch = forward_batch
    if get_parallel().attn_tp_rank != 0 or not batch.forward_mode.is_extend() or not batch.rids:
        return
    start = 0
    for name, done, length in zip(batch.rids, batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=False):
        if name.startswith(MARK) and output.last_hidden_states is not None:
            address, first_token, _ = json.loads(name.removeprefix(MARK))
            buffer = _buffer_at(BufferAddress(**{**address, "owner": int(os.environ[OWNER])}))
            source = slice(start, start + length)
            buffer.write(first_token + done, output.hidden_states[source], output.last_hidden_states[source])
        start += length
