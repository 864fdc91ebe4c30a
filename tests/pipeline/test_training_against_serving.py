"""What a block computes in training is what it computes when it is served."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pipeline.attention.cache import CacheStep, KVCache
from pipeline.blocks import MicroBatch
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.drafters.registry import build_drafter
from pipeline.drafters.rotary import Rotary
from pipeline.errors import UserError
from pipeline.losses.terms import Objective
from pipeline.serving.folder import read_drafter, write_drafter
from pipeline.target.spec import read_target
from pipeline.target.vocabulary import Vocabulary
from tests import tiny
from tests.overfit import overfit

SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_block_sees_only_its_own_prefix(kind):
    drafter = tiny.random_drafter(kind)
    batch = MicroBatch.join([tiny.whole_batch(range(9), [4], 3), tiny.whole_batch(range(10, 26), [3, 8, 10], 3)])
    features = tiny.random_states(batch)[0]
    (block, anchor) = (2, 17)
    before = tiny.block_logits(drafter, batch, features)[block]

    changed = features.clone()
    ids = batch.input_ids.copy()
    changed[:9] += 1  # the other sample
    changed[anchor:] += 1
    ids[[4, 12]] = 40  # other blocks' anchors
    fewer = MicroBatch(ids, batch.positions, batch.offsets, batch.anchors[:3], batch.valid_counts[:3])
    assert_close(tiny.block_logits(drafter, fewer, changed)[block], before, atol=1e-5, rtol=1e-5)
    for seen in (9, anchor - 1):
        changed = features.clone()
        changed[seen] += 1
        assert not torch.allclose(tiny.block_logits(drafter, batch, changed)[block], before, atol=1e-3)


@pytest.mark.parametrize("options", [{}, SLIDING, {**SLIDING, "is_causal": False}, {"is_causal": True}])
@pytest.mark.parametrize("kind", tiny.KINDS)
@torch.no_grad()
def test_a_training_block_equals_a_decoding_step(kind, options):
    drafter = tiny.random_drafter(kind, **options)
    shared = tiny.vocabulary()
    ids = np.arange(3, 23)
    anchor = 12
    features = tiny.target().capture(ids, drafter.config.taps)[0]
    batch = MicroBatch.join([tiny.whole_batch(range(7), [2], 3), tiny.whole_batch(ids, [anchor], 3)])
    trained = tiny.block_logits(drafter, batch, torch.cat([features[:7], features]))[1]

    target_cache = tiny.decoder().make_cache(1, 32)
    draft_cache = KVCache(1, 32)
    for start, tokens in ((0, ids[:8]), (8, [*ids[8:10], 40, 41]), (10, [*ids[10:12], 42, 43])):  # with rejected tails
        states, _ = target_cache.extend(torch.tensor(tokens)[None], 0, [start], drafter.config.taps)
        drafter.remember(states, CacheStep(draft_cache, 0, np.array([start]), len(tokens), tiny.CPU))
    step = CacheStep(draft_cache, 0, np.array([anchor]), drafter.config.block_size, tiny.CPU)
    hidden = drafter.draft(torch.tensor(ids[anchor : anchor + 1]), step, shared)[0]
    served = drafter.head_input(hidden, torch.tensor(ids[anchor : anchor + 3]), shared).logits(shared)
    assert_close(served, trained, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_the_last_input_reaches_the_first_proposal_only_when_bidirectional(kind, is_causal):
    drafter = tiny.random_drafter(kind, is_causal=is_causal)
    batch = tiny.whole_batch(range(12), [6], 3)
    features = tiny.random_states(batch)[0]
    before = tiny.block_logits(drafter, batch, features)[0, 0]

    def change_last_row(layer, inputs):
        inputs[0][:, -1] += torch.arange(32.0)

    drafter.layers[0].register_forward_pre_hook(change_last_row)
    assert torch.allclose(tiny.block_logits(drafter, batch, features)[0, 0], before, atol=1e-5) == is_causal


def test_valid_proposals_end_with_the_reply():
    supervised = np.isin(np.arange(16), [4, 5, 6, 7, 8, 9, 11, 12])
    batch = MicroBatch.of_sample(np.arange(100, 116), supervised, np.array([7]), 4)
    assert batch.valid(4).tolist() == [[True, True, False, False]]
    assert batch.slot_indices(4)[0, :2].tolist() == [7, 8]
    assert batch.input_ids[batch.slot_indices(4, shift=1)][0, :2].tolist() == [108, 109]


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_an_overfitted_export_has_every_proposal_accepted(kind, tmp_path):
    request = Request(tiny.prompts()[0])
    answer = tiny.decoder().decode([request], DecodeOptions(17))[0].output_ids
    drafter = build_drafter(tiny.make_config(kind))
    overfit(drafter, tiny.target(), request.input_ids, answer, Objective({"ce": 1}, "decay"))
    write_drafter(tmp_path, drafter, torch.float32)
    (generation,) = tiny.decoder().decode([request], DecodeOptions(17), read_drafter(str(tmp_path), tiny.spec()))
    assert generation.output_ids == answer
    assert generation.accepted_counts == [0, 0, 0, 4]


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({"rope_theta": 777.0}, {"rope_type": "default"}),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 777.0}}, {"rope_type": "default"}),
        ({"rope_theta": 777.0, "rope_scaling": {"type": "yarn", **YARN}}, YARN),
        ({"rope_parameters": {**YARN, "rope_theta": 777.0}}, YARN),
    ],
)
def test_rope_is_inherited_and_exported(stored, expected, tmp_path):
    from transformers import AutoModel

    folder = shutil.copytree(tiny.TARGET, tmp_path / "target")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps({**config, **stored}))
    target = read_target(str(folder))
    write_drafter(tmp_path / "draft", build_drafter(tiny.make_config("dflash", target)), torch.float32)
    written = json.loads((tmp_path / "draft" / "config.json").read_text())
    assert (written["rope_theta"], written["rope_parameters"]) == (777.0, {**expected, "rope_theta": 777.0})

    # A bf16 drafter keeps its frequencies in fp32.
    drafter = read_drafter(str(tmp_path / "draft"), target).bfloat16()
    positions = torch.arange(500)
    theirs = AutoModel.from_pretrained(folder).rotary_emb(torch.ones(1), positions[None])
    assert_close([part[:, 0] for part in drafter.rotary(positions, torch.ones(1))], [part[0] for part in theirs])


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 8.0},
        {**YARN, "original_max_position_embeddings": 4096},
        {**YARN, "truncate": False, "beta_fast": 16, "beta_slow": 2, "mscale": 1.0, "mscale_all_dim": 0.7},
        {**YARN, "attention_factor": 1.3},
        {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
)
def test_every_rope_scaling_equals_that_of_transformers(scaling):
    from transformers.models.qwen3.modeling_qwen3 import Qwen3Config, Qwen3RotaryEmbedding

    rope = {**scaling, "rope_theta": 1e4}
    positions = torch.arange(300)
    ours = Rotary(tiny.make_config(head_dim=128, rope_parameters=rope))(positions, torch.ones(1))
    theirs = Qwen3RotaryEmbedding(Qwen3Config(head_dim=128, rope_parameters=rope))(torch.ones(1), positions[None])
    assert_close([part[:, 0] for part in ours], [part[0] for part in theirs], atol=1e-4, rtol=0)


def test_the_configured_mask_token_is_trained_and_exported(tmp_path):
    drafter = tiny.random_drafter(mask_token_id=33)
    batch = tiny.whole_batch(range(12), [6], 3)
    embedding = tiny.vocabulary().embedding.clone().requires_grad_()
    shared = Vocabulary(embedding, tiny.vocabulary().head)
    tiny.block_logits(drafter, batch, tiny.random_states(batch)[0], shared=shared).square().sum().backward()
    assert embedding.grad.any(1).nonzero().flatten().tolist() == [6, 33]
    write_drafter(tmp_path, drafter, torch.float32)
    assert json.loads((tmp_path / "config.json").read_text())["dflash_config"]["mask_token_id"] == 33
    with pytest.raises(UserError, match=r"drafter\.mask_token_id is 48"):
        tiny.make_config(mask_token_id=48)


@pytest.mark.parametrize("name", tiny.GOLDEN_DRAFTS)
def test_output_equals_plain_decoding_when_the_target_emits_the_mask_token(name):
    from transformers import AutoModelForCausalLM

    prompt = tiny.prompts()[0]
    plain = AutoModelForCausalLM.from_pretrained(tiny.TARGET).generate(torch.tensor([prompt]), max_new_tokens=40)
    (ours,) = tiny.decoder().decode([Request(prompt)], DecodeOptions(40), tiny.golden_drafter(name))
    assert 47 in ours.output_ids
    assert prompt + ours.output_ids == plain[0].tolist()


@pytest.mark.parametrize("options", [{}, SLIDING, {**SLIDING, "is_causal": False}, {"rope_parameters": YARN}])
@torch.no_grad()
def test_the_authors_package_loads_an_export_and_computes_the_same_logits(options, tmp_path):
    from dflash.model import DFlashDraftModel

    drafter = tiny.random_drafter("dflash", **options)
    shared = tiny.vocabulary()
    anchor = 14
    write_drafter(tmp_path, drafter, torch.float32)
    theirs, report = DFlashDraftModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert (theirs.block_size, theirs.target_layer_ids, theirs.mask_token_id) == (4, [0, 2, 4], 47)

    batch = tiny.whole_batch(range(20), [anchor], 3)
    features = tiny.random_states(batch)[0]
    hidden = theirs(
        position_ids=torch.arange(anchor + 4)[None],
        noise_embedding=shared.embedding[[anchor, 47, 47, 47]][None],
        target_hidden=features[None, :anchor].flatten(2),
    )
    assert_close(hidden[:, 1:] @ shared.head.T, tiny.block_logits(drafter, batch, features), atol=1e-4, rtol=1e-4)
