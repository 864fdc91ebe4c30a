import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from actors.engines.protocol import EngineSetup
from actors.runtime.placement import Hardware
from actors.target_worker import TargetWorker
from pipeline.blocks import MicroBatch
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.drafters.derive import choose_mask_token, default_taps
from pipeline.drafters.registry import build_drafter
from pipeline.errors import UserError
from pipeline.target.fingerprint import target_fingerprint
from pipeline.target.model import TargetModel
from pipeline.target.spec import read_target
from pipeline.target.vocabulary import load_vocabulary
from tests import tiny
from tests.families import FAMILIES, save_family

TAPS = (0, 2, 4)


def capturer(target, dtype="float32"):
    return TargetWorker(Hardware("cpu", dtype, 1), EngineSetup(target, "transformers", TAPS))


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_capture_teacher_and_decoding_equal_the_models_own(family, tmp_path):
    target = read_target(str(save_family(tmp_path, family)))
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert target.stop_ids == (43, 46)
    capturer(target).check_capture()

    own = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    model = TargetModel(target, tiny.CPU, torch.float32)
    shared = load_vocabulary(target, tiny.CPU, torch.float32)
    ids = np.arange(2, 30)
    expected = own(torch.tensor(ids)[None], output_hidden_states=True)
    features, final_hidden = model.capture(ids, TAPS)
    assert_close(features, torch.stack([expected.hidden_states[tap + 1][0] for tap in TAPS], 1), atol=1e-3, rtol=1e-4)
    assert_close(shared.teacher_logits(final_hidden), expected.logits[0], atol=1e-4, rtol=1e-4)
    assert_close(shared.embed(torch.tensor(ids), scaled=True), own.get_input_embeddings()(torch.tensor(ids)))

    drafter = tiny.randomise(build_drafter(tiny.make_config("dfly", target)))
    generations = Decoder(model).decode([Request(p) for p in tiny.prompts()], DecodeOptions(20, batch_size=2), drafter)
    for prompt, generation in zip(tiny.prompts(), generations, strict=True):
        assert prompt + generation.output_ids == own.generate(torch.tensor([prompt]), max_new_tokens=20)[0].tolist()


def test_a_teacher_that_differs_from_the_target_is_refused(tmp_path):
    target = read_target(str(save_family(tmp_path, "gemma2")))
    with pytest.raises(UserError, match="cannot reproduce"):
        capturer(replace(target, logit_cap=None)).check_capture()


def test_a_target_with_recurrent_state_is_refused(tmp_path):
    layers = {"layer_types": ["conv", "full_attention"] * 3, "block_multiple_of": 8}
    with pytest.raises(UserError, match="Cached decoding of this lfm2 target"):
        capturer(read_target(str(save_family(tmp_path, "lfm2", **layers)))).check_capture()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("bfloat16", 0.05)])
def test_each_sample_of_a_row_equals_its_solo_forward(dtype, tolerance):
    random = np.random.default_rng(0)
    prefix = random.integers(0, 44, 64)
    samples = [random.integers(0, 44, n) for n in (5, 17, 9)] + [np.append(prefix, tail) for tail in ([1, 2], [3])]
    receipt, capture = capturer(tiny.spec(), dtype).capture(
        MicroBatch.join([tiny.whole_batch(s, [0], 1) for s in samples])
    )
    assert receipt.finite
    solo = [torch.cat(parts) for parts in zip(*(tiny.target().capture(s, TAPS) for s in samples), strict=True)]
    for ours, expected in zip(capture.tensors(), solo, strict=True):
        assert (ours.shape, ours.dtype) == (expected.shape, getattr(torch, dtype))
        assert (ours - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("tied", [True, False])
def test_a_missing_head_is_the_embedding_only_when_tied(tied, tmp_path):
    folder = shutil.copytree(tiny.TARGET, tmp_path / "target")
    weights = load_file(tiny.TARGET / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "tie_word_embeddings": tied}))
    target = read_target(str(folder))
    assert target_fingerprint(target) != target_fingerprint(tiny.spec())
    if tied:
        assert torch.equal(load_vocabulary(target, tiny.CPU, torch.float32).head, weights["model.embed_tokens.weight"])
    else:
        with pytest.raises(UserError, match=r"no lm_head\.weight"):
            load_vocabulary(target, tiny.CPU, torch.float32)


def test_a_moved_target_keeps_its_fingerprint(tmp_path):
    moved = read_target(str(shutil.copytree(tiny.TARGET, tmp_path / "moved")))
    assert target_fingerprint(moved) == target_fingerprint(tiny.spec())


@pytest.mark.parametrize(("depth", "taps"), [(36, (1, 9, 17, 25, 33)), (6, (1, 2, 3)), (4, (1,)), (2, (0,))])
def test_default_taps(depth, taps):
    assert default_taps(depth) == taps


def test_the_mask_token_is_chosen_in_order_and_never_added():
    tokenizer = tiny.spec().tokenizer()
    assert choose_mask_token(replace(tiny.spec(), vocab_size=64), tokenizer) == (47, "the tokenizer's mask token")
    tokenizer.mask_token = None
    assert choose_mask_token(replace(tiny.spec(), vocab_size=64), tokenizer)[0] == 48
    assert choose_mask_token(tiny.spec(), tokenizer) == (47, "the special token <mask>, which chats do not use")
    tokenizer.chat_template += "<mask>"
    with pytest.raises(UserError, match=r"Set drafter\.mask_token_id"):
        choose_mask_token(tiny.spec(), tokenizer)
    assert len(tokenizer) == 48
