import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close

from pipeline.attention import flex, sdpa
from pipeline.attention.cache import CacheStep, KVCache
from pipeline.attention.dense import dense_attention, dense_mask
from pipeline.attention.flex import block_mask, buckets, flex_block_attention
from pipeline.attention.rule import AttentionRule
from pipeline.attention.sdpa import sdpa_attention
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


def eager_flex(*arguments):
    return flex_block_attention(*arguments, kernel=flex_attention)


def literal_mask(batch, rows, causal, window):
    """The rule in the words of docs/method.md, one pair at a time."""
    sample_of = np.searchsorted(batch.offsets, np.arange(len(batch.input_ids)), "right")
    mask = []
    for block, anchor in enumerate(batch.anchors):
        for query in range(anchor, anchor + rows):
            oldest = -1 if window is None else query - (window - 1)
            context = [sample == sample_of[anchor] and oldest <= key < anchor for key, sample in enumerate(sample_of)]
            own = [
                other == block and key >= oldest and (key <= query or not causal)
                for other in range(len(batch.anchors))
                for key in range(anchor, anchor + rows)
            ]
            mask.append(context + own)
    return torch.tensor(np.array(mask))


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
@pytest.mark.parametrize("is_causal", [None, False, True])
@pytest.mark.parametrize("window", [None, 1, 3, 9])
def test_dense_sdpa_and_flex_follow_the_rule(window, is_causal, kind, monkeypatch):
    monkeypatch.setattr(sdpa, "GROUP_BLOCKS", 3)
    monkeypatch.setattr(sdpa, "MOST_KEPT_KEYS", 8)
    layer_types = ["sliding_attention" if window else "full_attention", "full_attention"]
    drafter = tiny.random_drafter(
        kind, proposals=4, layer_types=layer_types, sliding_window=window, is_causal=is_causal
    )
    config = drafter.config
    batch = tiny.random_batch(proposals=4)
    causal = (window is not None, False) if is_causal is None else (is_causal, is_causal)
    for rule, layer_causal, layer_window in zip(config.rules, causal, (window, None), strict=True):
        expected = literal_mask(batch, config.block_size, layer_causal, layer_window)
        assert torch.equal(dense_mask(rule, batch, config.block_size, tiny.CPU), expected)

    features = tiny.random_states(batch)[0].requires_grad_()
    dense, grouped = (tiny.block_logits(drafter, batch, features, path) for path in (dense_attention, sdpa_attention))
    assert_close(grouped, dense, atol=1e-4, rtol=1e-4)
    sources = [features, drafter.layers[0].self_attn.q_proj.weight, drafter.layers[0].self_attn.k_proj.weight]
    gradients = (torch.autograd.grad(logits.sin().mean(), sources) for logits in (grouped, dense))
    assert_close(*gradients, atol=1e-4, rtol=1e-3)
    with torch.no_grad():
        assert_close(tiny.block_logits(drafter, batch, features, eager_flex), dense, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("path", [dense_attention, sdpa_attention, eager_flex])
def test_hidden_keys_have_no_effect_with_three_anchors_of_seven_rows(path):
    batch = tiny.whole_batch(range(20), [6, 9, 15], 6)
    rule = AttentionRule(causal=True, window=4)
    query = torch.randn(3, 7, 4, 8)
    key = torch.randn(3, 7, 2, 8)
    value = torch.randn(3, 7, 2, 8)
    context = torch.randn(2, 20, 2, 8)
    attend = path(rule, batch, 7, tiny.CPU)
    before = attend(query, key, value, *context)
    context[:, :6] += 9
    context[:, 9:] += 9
    for tensor in (key, value):
        tensor[[0, 2]] += 9
    after = attend(query, key, value, *context)
    assert_close(after[1], before[1])
    assert not torch.allclose(after[0], before[0])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    lengths=st.lists(st.integers(2, 450), min_size=1, max_size=3),
    anchors=st.integers(1, 90),
    rows=st.sampled_from([1, 3, 7, 8, 16]),
    rule=st.builds(AttentionRule, st.booleans(), st.none() | st.integers(1, 400)),
    seed=st.integers(0, 99),
)
def test_direct_block_mask_equals_create_block_mask(lengths, anchors, rows, rule, seed):
    assert_equal_block_masks(rule, tiny.random_batch(lengths, min(anchors, 300 // rows), rows, seed), rows)


def test_direct_block_mask_marks_full_tiles():
    mask = assert_equal_block_masks(AttentionRule(False), tiny.whole_batch(range(500), range(300, 332), 7), 8)
    assert mask.full_kv_num_blocks.sum() == 4


def test_the_queries_are_not_padded_to_a_long_context(monkeypatch):
    tiles = [
        block_mask(AttentionRule(False), tiny.whole_batch(range(n), [n - 9], 7), 8, tiny.CPU) for n in (2**14, 2**17)
    ]
    assert tiles[1].kv_indices.numel() < 8 * tiles[0].kv_indices.numel()
    monkeypatch.setattr(flex, "MOST_PADDED_QUERIES", 128)
    batch = tiny.whole_batch(range(500), range(300, 490, 20), 7)
    assert assert_equal_block_masks(AttentionRule(False), batch, 8).shape[-2:] == (128, 640)
    inputs = [*torch.randn(3, 10, 8, 2, 8), *torch.randn(2, 500, 2, 8)]
    assert_close(*(path(AttentionRule(False), batch, 8, tiny.CPU)(*inputs) for path in (eager_flex, dense_attention)))


def test_on_a_cpu_nothing_that_grows_with_both_the_blocks_and_a_long_context_is_kept():
    batch = tiny.whole_batch(range(3000), range(2500, 2990, 2), 3)
    inputs = [part.requires_grad_() for part in (*torch.randn(3, 245, 4, 2, 8), *torch.randn(2, 3000, 2, 8))]
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        sdpa_attention(AttentionRule(False), batch, 4, tiny.CPU)(*inputs)
    assert sum(kept.values()) < 2 * sum(part.nbytes for part in inputs)


def assert_equal_block_masks(rule, batch, rows):
    size, context = buckets(batch, rows)
    tokens = len(batch.input_ids)
    dense = dense_mask(rule, batch, rows, tiny.CPU)
    padded = torch.zeros(size, context + size, dtype=torch.bool)
    padded[: len(dense), :tokens], padded[: len(dense), context:][:, : len(dense)] = dense.split(
        [tokens, len(dense)], 1
    )
    ours = block_mask(rule, batch, rows, tiny.CPU)
    theirs = create_block_mask(lambda b, h, query, key: padded[query, key], None, None, *padded.shape, device="cpu")
    for side in ("kv", "full_kv", "q", "full_q"):
        for part in (f"{side}_num_blocks", f"{side}_indices"):
            assert torch.equal(getattr(ours, part), getattr(theirs, part)), part
    assert torch.equal(ours.mask_mod(0, 0, torch.arange(size)[:, None], torch.arange(context + size)), padded)
    return ours


@torch.no_grad()
def test_thirty_rows_of_differing_lengths_compile_once_a_bucket():
    graphs = []
    kernel = torch.compile(
        flex_attention, dynamic=False, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward
    )
    for index in range(30):
        batch = tiny.random_batch((20 + 15 * index,), 3 + index, 3, index)
        query = torch.randn(len(batch.anchors), 4, 2, 8)
        context = torch.randn(len(batch.input_ids), 2, 8)
        rule = AttentionRule(index % 2 == 0, index or None)
        flex_block_attention(rule, batch, 4, tiny.CPU, kernel)(query, query, query, context, context)
    assert len(graphs) == 3  # 128, 256 and 512


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lone_query_reads_the_keys_of_its_own_lane(dtype):
    torch.manual_seed(0)
    keys, values = torch.randn(2, 2, 9, 3, 8).to(dtype)
    query = torch.randn(2, 1, 3, 8).to(dtype)
    cache, starts, lanes = KVCache(2, 9), np.array([8, 4]), [0, 1]
    CacheStep(cache, 0, np.array([0, 0]), 9, tiny.CPU).write(0, keys, values)
    newest = [one[lanes, starts][:, None] for one in (keys, values)]
    ours = CacheStep(cache, 0, starts, 1, tiny.CPU).attend(0, AttentionRule(causal=True, window=None), query, *newest)
    for lane, stop in enumerate(starts + 1):
        weights = torch.einsum("qhd,khd->hqk", query[lane].float(), keys[lane, :stop].float()).div(8**0.5).softmax(-1)
        expected = torch.einsum("hqk,khd->qhd", weights, values[lane, :stop].float())
        assert_close(ours[lane].float(), expected, atol=2 * torch.finfo(dtype).eps, rtol=2 * torch.finfo(dtype).eps)
