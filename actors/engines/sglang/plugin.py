"""Both ends of capturing from stock SGLang: the plugin inside its scheduler, and the memory that it writes to.

The states travel through anonymous shared memory that belongs to the target worker. It has no name in any file
system, so the kernel frees it however the processes end.

SGLang imports this module in every process on a machine where blockdraft is installed. Keep its imports light.
"""

import json
import mmap
import os
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

OWNER = "BLOCKDRAFT_CAPTURE_OWNER"  # the target worker's process id. Without it, the plugin does nothing.
MARK = "blockdraft:"


@dataclass(frozen=True)
class CaptureBuffer:
    """Shared memory for the states of one call's samples, laid end to end."""

    descriptor: int  # in the owner's process
    tokens: int
    taps: int
    hidden: int
    dtype: str

    def map(self, owner: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return features [T, taps, H], final hidden states [T, H], and whether each token has been written [T]."""
        dtype = getattr(torch, self.dtype)
        state_bytes = self.tokens * self.hidden * dtype.itemsize
        sizes = [state_bytes * self.taps, state_bytes, self.tokens]
        with open(f"/proc/{owner}/fd/{self.descriptor}", "r+b") as file:
            file.truncate(sum(sizes))
            memory = torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
        features, final_hidden, written = memory.split(sizes)
        return (
            features.view(dtype).view(self.tokens, self.taps, -1),
            final_hidden.view(dtype).view(self.tokens, -1),
            written,
        )

    def request_id(self, first_token: int, nonce: str) -> str:
        """Make an id that carries the place where the request's states go."""
        return MARK + json.dumps([asdict(self), first_token, nonce])


def install() -> None:
    """Hook into the scheduler. This is the entry point in the group sglang.srt.plugins."""
    if OWNER not in os.environ:
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.model_executor.model_runner.ModelRunner.forward", _after_forward, HookType.AFTER)


def _after_forward(result: Any, runner: Any, forward_batch: Any, *arguments: Any, **options: Any) -> None:
    """Copy this chunk of each of our requests out, before the next forward pass reuses the tensors."""
    from sglang.srt.runtime_context import get_parallel

    output = result.logits_output
    batch = forward_batch
    if get_parallel().attn_tp_rank != 0 or not batch.forward_mode.is_extend() or not batch.rids:
        return
    start = 0
    for request_id, done, length in zip(
        batch.rids, batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=False
    ):
        if request_id.startswith(MARK) and output.last_hidden_states is not None:
            buffer, first_token, _ = json.loads(request_id.removeprefix(MARK))
            features, final_hidden, written = CaptureBuffer(**buffer).map(int(os.environ[OWNER]))
            source = slice(start, start + length)
            place = slice(first_token + done, first_token + done + length)
            features[place] = output.hidden_states[source].view_as(features[place])
            final_hidden[place] = output.last_hidden_states[source].view_as(final_hidden[place])
            written[place] = 1
        start += length
