"""What SGLang's DFLASH and DSPARK workers lack on a CPU, and a record of the blocks that they verify.

The attention below stands in for SGLang's kernels. It takes causality and windows from SGLang's own layers.
"""

import json
import os
from pathlib import Path
from unittest.mock import patch

import torch


def attend_to_block(original, backend, query, key, value, layer, batch, *arguments, **options):
    if not batch.forward_mode.is_target_verify():
        return original(backend, query, key, value, layer, batch, *arguments, **options)
    from sglang.srt.layers.radix_attention import AttentionType
    from sglang.srt.mem_cache.memory_pool import KVWriteLoc

    backend.kv_layers.layer(layer.layer_id).store(layer, KVWriteLoc(batch.out_cache_loc), key, value)
    stored = backend.kv_layers.read(layer.layer_id)
    outputs = []
    tables = backend.req_to_token_pool.req_to_token[batch.req_pool_indices]
    queries = query.reshape(len(tables), -1, layer.tp_q_head_num, layer.qk_head_dim)
    new_slots = batch.out_cache_loc.view(len(tables), -1)
    for own, table, known, new in zip(queries, tables, batch.seq_lens.tolist(), new_slots, strict=True):
        slots = torch.cat([table[:known].long(), new])
        visible = torch.ones(len(new), len(slots), dtype=torch.bool)
        if layer.attn_type != AttentionType.ENCODER_ONLY:
            visible = visible.tril(known)
        if (layer.sliding_window_size or -1) >= 0:
            visible = visible.triu(known - layer.sliding_window_size)
        inputs = (tensor.transpose(0, 1) for tensor in (own, stored.key()[slots], stored.value()[slots]))
        mixed = torch.nn.functional.scaled_dot_product_attention(*inputs, visible, scale=layer.scaling, enable_gqa=True)
        outputs.append(mixed.transpose(0, 1).flatten(1))
    return torch.cat(outputs)


class AsXpu:
    device = "xpu"

    def __init__(self, view):
        self._view = view

    def __getattr__(self, name):
        return getattr(self._view, name)


def check_dspark_arguments(original, arguments):
    """The check admits three devices by name, and asks no platform."""
    from sglang.srt.arg_groups import speculative_hook

    view = speculative_hook.resolving_view
    with patch.object(speculative_hook, "resolving_view", lambda given: AsXpu(view(given))):
        return original(arguments)


def cap_logits(original, logits, cap):
    """SGLang's kernel calls a tanh that Triton's interpreter does not have."""
    return logits.div_(cap).tanh_().mul_(cap)


def norm_in_place(original, norm, x, residual=None, *arguments, **options):
    """CUDA's fused kernels write the sum over the residual, and the normed sum over the input."""
    result = original(norm, x, residual, *arguments, **options)
    if residual is None:
        return result
    return x.copy_(result[0]), residual.copy_(result[1])


def record_block(result, runner, batch, *arguments, **options):
    failure = Path(os.environ["VERIFIED_BLOCKS"]).with_name("failure")  # a test's wish for the scheduler to raise
    if batch.forward_mode.is_decode() and failure.exists():
        raise RuntimeError(failure.read_text())
    if batch.forward_mode.is_target_verify() and not runner.is_draft_worker:
        with open(os.environ["VERIFIED_BLOCKS"], "a") as file:
            file.write(json.dumps(batch.input_ids.tolist()) + "\n")


def install():
    if torch.cuda.is_available():
        return
    from sglang.srt.arg_groups.choices import add_draft_attention_backend_choices
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    add_draft_attention_backend_choices(["torch_native"])
    torch.Tensor.record_stream = lambda tensor, stream: None
    hooks = {
        "layers.logits_processor.fused_softcap": cap_logits,
        "layers.attention.torch_native_backend.TorchNativeAttnBackend.forward_extend": attend_to_block,
        "layers.layernorm.RMSNorm.forward_native": norm_in_place,
        "layers.layernorm.GemmaRMSNorm.forward_native": norm_in_place,
        "layers.layernorm.Gemma3RMSNorm.forward_native": norm_in_place,
        "arg_groups.speculative_hook._handle_dspark": check_dspark_arguments,
    }
    for name, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{name}", hook, HookType.AROUND)
    if "VERIFIED_BLOCKS" in os.environ:
        HookRegistry.register(
            "sglang.srt.model_executor.model_runner.ModelRunner.forward", record_block, HookType.AFTER
        )
