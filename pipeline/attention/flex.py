"""Training attention for GPUs: FlexAttention under a block mask built straight from the anchors."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from pipeline.attention.rule import Attend, AttentionRule, VisibleKeys, mask_function
from pipeline.blocks import Bools, Ints, MicroBatch, upload

TILE = 128
MOST_PADDED_QUERIES = 8192


def buckets(batch: MicroBatch, block_size: int) -> tuple[int, int]:
    """Return the lengths that the queries and the context are padded to. The mask skips the padding.

    One power of two for both keeps the number of compiled shapes logarithmic. But the queries do not follow a long
    context, or the mask's tiles would grow with its square.
    """
    return padded_lengths(len(batch.anchors) * block_size, len(batch.input_ids))


def padded_lengths(queries: int, tokens: int) -> tuple[int, int]:
    least, context = (max(TILE, 1 << (length - 1).bit_length()) for length in (queries, max(queries, tokens)))
    return max(least, min(context, MOST_PADDED_QUERIES)), context


def _tiles_up_to(positions: Ints) -> Ints:
    return (positions + TILE - 1) // TILE


def _queries_per_tile(first: Ints, stop: Ints, key_tiles: int) -> Ints:
    """Count, for each [query tile, key tile], the queries that have the key tile in one of their ranges [2, Q]."""
    query_tile = np.broadcast_to(np.arange(first.shape[1]) // TILE, first.shape)
    edges = np.zeros((first.shape[1] // TILE, key_tiles + 1), np.int64)
    used = first < stop
    np.add.at(edges, (query_tile[used], first[used]), 1)
    np.add.at(edges, (query_tile[used], stop[used]), -1)
    return edges.cumsum(1)[:, :-1]


def _listed(tiles: Bools, device: torch.device) -> tuple[Tensor, Tensor]:
    counts = tiles.sum(1)
    order = np.argsort(~tiles, axis=1, kind="stable")
    return upload(counts.astype(np.int32)[None, None], device), upload(order.astype(np.int32)[None, None], device)


def block_mask(rule: AttentionRule, batch: MicroBatch, block_size: int, device: torch.device) -> BlockMask:
    """Build the mask over the padded queries, and the context followed by as many keys of blocks."""
    size, context = buckets(batch, block_size)
    ranges = VisibleKeys.of(rule, batch, block_size).flat(context)
    ranges = np.pad(ranges, ((0, 0), (0, size - ranges.shape[1])))
    first = ranges[0::2]
    stop = ranges[1::2]
    key_tiles = (context + size) // TILE
    touched = _queries_per_tile(first // TILE, np.where(first < stop, _tiles_up_to(stop), 0), key_tiles) > 0
    full = _queries_per_tile(_tiles_up_to(first), stop // TILE, key_tiles) == TILE
    return BlockMask.from_kv_blocks(
        *_listed(touched & ~full, device),
        *_listed(full, device),
        BLOCK_SIZE=TILE,
        mask_mod=mask_function(upload(ranges.astype(np.int32), device)),
        seq_lengths=(size, context + size),
    )


@cache
def compiled_flex() -> Callable[..., Tensor]:
    # Past its limit of shapes, torch.compile would fall back to a dense score matrix. `fullgraph` makes that an error.
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return torch._dynamo.config.patch(recompile_limit=64)(compiled)


def _kernel_options(query: Tensor) -> dict[str, int] | None:
    """Shrink the tiles of wide heads. Inductor's are an A100's, and overflow the shared memory of an L40S or a 4090."""
    head_bytes = (1 << (query.shape[-1] - 1).bit_length()) * query.itemsize
    if head_bytes <= 256:
        return None
    keys = max(16, 16_384 // head_bytes)
    forward = {"fwd_BLOCK_M": 2 * keys, "fwd_BLOCK_N": keys, "fwd_num_stages": 2}
    backward = {f"bwd_BLOCK_{name}": keys for name in ("M1", "N1", "M2", "N2")}
    if query.dtype == torch.float32:  # its backward tiles are the smallest already
        return forward
    return {**forward, **backward, "bwd_num_stages": 1}


def _padded(*parts: tuple[Tensor, int]) -> Tensor:
    """Lay [..., heads, D] tensors end to end, each padded to its size, as [1, heads, length, D]. Copy at most once."""
    pieces = []
    for part, size in parts:
        flat = part.flatten(0, -3)
        pieces.append(flat)
        if len(flat) < size:
            pieces.append(flat.new_zeros(size - len(flat), *flat.shape[1:]))
    joined = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
    return joined.transpose(0, 1).unsqueeze(0)


def flex_block_attention(
    rule: AttentionRule,
    batch: MicroBatch,
    block_size: int,
    device: torch.device,
    kernel: Callable[..., Tensor] | None = None,
) -> Attend:
    mask = block_mask(rule, batch, block_size, device)
    size, context = buckets(batch, block_size)
    kernel = kernel or compiled_flex()

    def attend(query: Tensor, key: Tensor, value: Tensor, context_key: Tensor, context_value: Tensor) -> Tensor:
        keys = _padded((context_key, context), (key, size))
        values = _padded((context_value, context), (value, size))
        options = _kernel_options(query)
        mixed = kernel(_padded((query, size)), keys, values, block_mask=mask, enable_gqa=True, kernel_options=options)
        mixed = mixed.squeeze(0).transpose(0, 1)
        queries = len(query) * block_size
        if queries < size:  # the backward pass of a slice copies, even where nothing was cut
            mixed = mixed[:queries]
        return mixed.reshape(query.shape)

    return attend
