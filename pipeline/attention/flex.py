"""Training attention for GPUs: FlexAttention under a block mask built straight from the anchors."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from pipeline.attention.rule import Attend, AttentionRule, VisibleKeys, mask_function
from pipeline.blocks import Bools, Ints, Row, upload

TILE = 128


def bucket(row: Row, rows: int) -> int:
    """The length that both the context and the queries are padded to.

    One power of two for both keeps the number of compiled shapes logarithmic. The mask skips the padding.
    """
    return max(TILE, 1 << (max(len(row.input_ids), len(row.anchors) * rows) - 1).bit_length())


def _queries_per_tile(first: Ints, stop: Ints, key_tiles: int) -> Ints:
    """[query tiles, key tiles]: how many of a tile's queries have the key tile in one of their ranges [2, Q]."""
    query_tile = np.broadcast_to(np.arange(first.shape[1]) // TILE, first.shape)
    edges = np.zeros((first.shape[1] // TILE, key_tiles + 1), np.int64)
    used = first < stop
    np.add.at(edges, (query_tile[used], first[used]), 1)
    np.add.at(edges, (query_tile[used], stop[used]), -1)
    return edges.cumsum(1)[:, :-1]


def _listed(tiles: Bools, device: torch.device) -> tuple[Tensor, Tensor]:
    counts, order = tiles.sum(1), np.argsort(~tiles, axis=1, kind="stable")
    return upload(counts.astype(np.int32)[None, None], device), upload(order.astype(np.int32)[None, None], device)


def block_mask(rule: AttentionRule, row: Row, rows: int, device: torch.device) -> BlockMask:
    """The mask over `bucket` queries and twice as many keys. Work and memory go with queries plus tile pairs."""
    size = bucket(row, rows)
    ranges = VisibleKeys.of(rule, row, rows).flat(size)
    ranges = np.pad(ranges, ((0, 0), (0, size - ranges.shape[1])))
    first, stop, key_tiles = ranges[0::2], ranges[1::2], 2 * size // TILE
    touched = _queries_per_tile(first // TILE, np.where(first < stop, -(-stop // TILE), 0), key_tiles) > 0
    full = _queries_per_tile(-(-first // TILE), stop // TILE, key_tiles) == TILE
    return BlockMask.from_kv_blocks(
        *_listed(touched & ~full, device),
        *_listed(full, device),
        BLOCK_SIZE=TILE,
        mask_mod=mask_function(upload(ranges.astype(np.int32), device)),
        seq_lengths=(size, 2 * size),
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
    return {"fwd_BLOCK_M": 2 * keys, "fwd_BLOCK_N": keys, "fwd_num_stages": 2}


def _padded(parts: list[Tensor], size: int) -> Tensor:
    """Lay [..., heads, D] tensors end to end, each padded to `size`, as [1, heads, length, D]. Copy at most once."""
    pieces = []
    for part in parts:
        flat = part.flatten(0, -3)
        pieces.append(flat)
        if len(flat) < size:
            pieces.append(flat.new_zeros(size - len(flat), *flat.shape[1:]))
    joined = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
    return joined.transpose(0, 1).unsqueeze(0)


def flex_block_attention(
    rule: AttentionRule, row: Row, rows: int, device: torch.device, kernel: Callable[..., Tensor] | None = None
) -> Attend:
    mask = block_mask(rule, row, rows, device)
    size = bucket(row, rows)
    kernel = kernel or compiled_flex()

    def attend(query: Tensor, key: Tensor, value: Tensor, context_key: Tensor, context_value: Tensor) -> Tensor:
        keys = _padded([context_key, key], size)
        values = _padded([context_value, value], size)
        options = _kernel_options(query)
        mixed = kernel(_padded([query], size), keys, values, block_mask=mask, enable_gqa=True, kernel_options=options)
        mixed = mixed.squeeze(0).transpose(0, 1)
        queries = len(query) * rows
        if queries < size:  # the backward pass of a slice copies, even where nothing was cut
            mixed = mixed[:queries]
        return mixed.reshape(query.shape)

    return attend
