import json
import shutil
from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from pipeline.data.chat.template import ChatFormat
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.decoding.target_cache import NoCache, OwnCache
from pipeline.drafters.derive import choose_mask_token, default_sizes, default_taps
from pipeline.errors import UserError
from pipeline.target.config import read_config
from pipeline.target.model import TargetModel, check_loadable
from pipeline.target.spec import describe, read_target
from pipeline.target.vocabulary import load_vocabulary
from pipeline.training.initialisation import Initialisation
from tests import tiny
from tests.families import FAMILIES, SHAPE, WRAPPERS, edit_config, save_family, save_fp8, save_lora
from tests.gpu_dry.trace import Trace
from tests.targets import TAPS, assert_same_as_the_models_own, capturer
from tests.templates import save_text_target


@pytest.mark.parametrize("family", [*FAMILIES, *WRAPPERS])
def test_capture_teacher_and_decoding_equal_the_models_own(family, tmp_path, monkeypatch):
    assert_same_as_the_models_own(family, tmp_path, monkeypatch)


def test_a_teacher_that_differs_from_the_target_is_refused(tmp_path):
    target = read_target(str(save_family(tmp_path, "gemma2")))
    with pytest.raises(UserError, match="cannot reproduce"):
        capturer(replace(target, logit_cap=None)).check_capture()


@pytest.mark.parametrize("make", [NoCache, partial(OwnCache, stepwise=True)])
def test_the_slower_caches_decode_the_same(make):
    requests = [Request(prompt) for prompt in tiny.prompts()]
    drafter = tiny.golden_drafter("dspark")
    decoder = Decoder(tiny.target())
    expected = decoder.decode(requests, DecodeOptions(16, batch_size=2), drafter)
    decoder.make_cache = partial(make, tiny.target())
    assert decoder.decode(requests, DecodeOptions(16, batch_size=2), drafter) == expected


def test_a_quantised_target_is_captured_as_it_is_served_and_its_raw_weights_are_not_copied(tmp_path):
    meant = save_fp8(tmp_path / "fp8")
    save_file(meant, shutil.copytree(tiny.TARGET, tmp_path / "plain") / "model.safetensors")
    target, plain = (read_target(str(tmp_path / name)) for name in ("fp8", "plain"))
    assert capturer(target).check_capture() is None
    ids = np.arange(2, 30)
    ours, expected = (TargetModel(spec, tiny.CPU, torch.float32).capture(ids, TAPS) for spec in (target, plain))
    assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(ours[0], tiny.target().capture(ids, TAPS)[0], atol=1e-3)
    drafter = Initialisation(tiny.make_config(), target, 0, copy_target_layers=True).drafter()
    assert drafter.layers[-1].mlp.up_proj.weight.abs().max() < 1


def test_a_head_in_blocks_of_fp8_is_dequantised(tmp_path):
    meant = save_fp8(tmp_path / "head", also=["lm_head.weight"])
    target = read_target(str(tmp_path / "head"))
    assert_close(load_vocabulary(target, tiny.CPU, torch.float32).head, meant["lm_head.weight"])
    assert capturer(target).check_capture() is None


def test_modelopts_heads_are_dequantised_and_others_are_refused(model):
    def head_from(**tensors):
        weights = load_file(tiny.TARGET / "model.safetensors") | {f"lm_head.{k}": v for k, v in tensors.items()}
        save_file(weights, model / "model.safetensors")
        return load_vocabulary(read_target(str(model)), tiny.CPU, torch.float32).head

    fp8 = torch.full((48, 32), 3.0).to(torch.float8_e4m3fn)
    assert head_from(weight=fp8, weight_scale=torch.tensor(0.5), input_scale=torch.tensor(9.0)).unique() == 1.5
    packed = torch.full((48, 16), 0xF1, dtype=torch.uint8)  # 0.5 in the low half, which comes first, and then -6
    groups = torch.tensor([[2.0, 4.0]] * 48).to(torch.float8_e4m3fn)
    head = head_from(weight=packed, weight_scale=groups, weight_scale_2=torch.tensor(0.25))
    assert head.tolist() == [[0.25, -3.0] * 8 + [0.5, -6.0] * 8] * 48
    with pytest.raises(UserError, match=r"The lm_head of .* is quantised"):
        head_from(weight=fp8, weight_scale=torch.ones(48, 1), weight_zero_point=torch.ones(48, 1))


def test_quantisation_that_would_be_misread_is_refused(tmp_path):
    save_fp8(tmp_path / "table", also=["embed_tokens.weight"])
    with pytest.raises(UserError, match=r"embed_tokens of .* is quantised"):
        load_vocabulary(read_target(str(tmp_path / "table")), tiny.CPU, torch.float32)
    folder = tmp_path / "fp8"
    save_fp8(folder)
    with pytest.raises(UserError, match=r"quantised with modelopt.* target\.engine=sglang"):
        check_loadable(read_target(str(edit_config(folder, quantization_config={"quant_algo": "FP8"}))))
    with pytest.raises(UserError, match=r"does not apply: it ignores .*weight_scale_inv"):
        TargetModel(read_target(str(edit_config(folder, quantization_config=None))), tiny.CPU, torch.float32)


@torch.no_grad()
def test_an_adapter_is_merged_once_and_computes_what_it_did(tmp_path):
    adapted = save_lora(tmp_path / "lora")
    (tmp_path / "lora" / "chat_template.jinja").write_text("the adapter's")
    target = read_target(str(tmp_path / "lora"))
    ids = np.arange(2, 30)
    logits = TargetModel(target, tiny.CPU, torch.float32).own_logits(ids)
    assert_close(logits, adapted(torch.tensor(ids)[None]).logits[0], atol=1e-3, rtol=1e-3)
    assert not torch.allclose(logits, tiny.target().own_logits(ids), atol=0.1)
    assert target.tokenizer().chat_template == "the adapter's"
    written = (target.folder() / "model.safetensors").stat().st_mtime_ns
    assert (read_target(str(tmp_path / "lora")).folder() / "model.safetensors").stat().st_mtime_ns == written

    file = tmp_path / "lora" / "adapter_model.safetensors"
    save_file({name.replace("layers", "blocks"): weight for name, weight in load_file(file).items()}, file)
    with pytest.raises(UserError, match="does not fit"):
        read_target(str(tmp_path / "lora"))


@torch.no_grad()
def test_a_change_to_a_tied_head_does_not_reach_the_embedding(tmp_path):
    adapted = save_lora(tmp_path / "lora", save_family(tmp_path / "base", "llama"), modules=["lm_head"])
    ids = np.arange(2, 30)
    logits = TargetModel(read_target(str(tmp_path / "lora")), tiny.CPU, torch.float32).own_logits(ids)
    assert_close(logits, adapted(torch.tensor(ids)[None]).logits[0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", ["qwen3_5_text", "mistral3"])
def test_copied_norms_mean_what_they_meant_in_the_target(family, tmp_path):
    target = read_target(str(save_family(tmp_path, family)))
    drafter = Initialisation(tiny.make_config("dflash", target), target, 0, copy_target_layers=True).drafter()
    theirs = TargetModel(target, tiny.CPU, torch.float32).decoder.layers[-1]
    states = torch.randn(3, 32)
    assert_close(drafter.layers[-1].input_layernorm(states), theirs.input_layernorm(states), atol=1e-4, rtol=1e-4)
    assert_close(drafter.layers[-1].mlp(states), theirs.mlp(states))


def described(folder, **config):
    (folder / "config.json").write_text(json.dumps({"vocab_size": 1000, **config}))
    return describe(read_config(folder, False), "target")


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        ({"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288}, (32, 8, 128, 12288)),
        ({"model_type": "deepseek_v3", "hidden_size": 7168, "intermediate_size": 2048}, (32, 8, 128, 14336)),
        ({"model_type": "qwen3_5_moe_text", "hidden_size": 2048}, (16, 4, 128, 6144)),
        ({"model_type": "gpt_oss", "hidden_size": 2880}, (64, 8, 64, 8640)),
        ({"model_type": "novel", "hidden_size": 3072, "layers_block_type": ["ssm"] * 9}, (32, 8, 128, 9216)),
    ],
)
def test_derived_sizes_are_those_of_a_plain_dense_layer(config, sizes, tmp_path):
    derived = default_sizes(described(tmp_path, **config))
    names = ("num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size")
    assert tuple(derived[name] for name in names) == sizes


def test_a_wrappers_own_keys_count_and_an_unknown_model_needs_only_plain_fields(tmp_path):
    folder = edit_config(
        save_family(tmp_path / "gemma", "gemma3"), eos_token_id=7, quantization_config={"quant_method": "fp8"}
    )
    target = read_target(str(folder))
    assert (target.stop_ids, target.quantisation) == ((7, 43, 46), "fp8")

    novel = read_target(str(edit_config(shutil.copytree(tiny.TARGET, tmp_path / "novel"), model_type="novel")))
    assert tiny.make_config("dfly", novel) == tiny.make_config("dfly")
    with pytest.raises(UserError, match=r"Transformers cannot read .* target\.engine=sglang"):
        check_loadable(novel)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("bfloat16", 0.05)])
def test_each_sample_of_a_row_equals_its_solo_forward(dtype, tolerance):
    random = np.random.default_rng(0)
    prefix = random.integers(0, 44, 64)
    samples = [random.integers(0, 44, n) for n in (5, 17, 9)] + [np.append(prefix, tail) for tail in ([1, 2], [3])]
    receipt, capture = capturer(tiny.spec(), dtype).capture(tiny.whole_crops(*samples))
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
    assert target.fingerprint != tiny.spec().fingerprint
    if tied:
        assert torch.equal(load_vocabulary(target, tiny.CPU, torch.float32).head, weights["model.embed_tokens.weight"])
    else:
        with pytest.raises(UserError, match=r"no lm_head\.weight"):
            load_vocabulary(target, tiny.CPU, torch.float32)


def test_a_moved_target_keeps_its_fingerprint(tmp_path):
    moved = read_target(str(shutil.copytree(tiny.TARGET, tmp_path / "moved")))
    assert moved.fingerprint == tiny.spec().fingerprint


@pytest.mark.parametrize(("depth", "taps"), [(36, (1, 9, 17, 25, 33)), (6, (1, 2, 3)), (4, (1,)), (2, (0,))])
def test_default_taps(depth, taps):
    assert default_taps(depth) == taps


def test_a_tokenizer_is_loaded_once_for_its_files_and_using_it_changes_no_fingerprint(tmp_path):
    file = save_text_target(tmp_path, "llama3") / "tokenizer.json"
    before = read_target(str(tmp_path)).tokenizer()
    assert read_target(str(tmp_path)).tokenizer() is before
    truncation = {"direction": "Right", "max_length": 9, "strategy": "LongestFirst", "stride": 0}
    file.write_text(json.dumps({**json.loads(file.read_text()), "truncation": truncation}))
    target = read_target(str(tmp_path))
    assert target.tokenizer().backend_tokenizer.truncation
    fingerprint = ChatFormat(target).fingerprint()
    target.tokenizer().encode("This switches the truncation off.")
    assert not target.tokenizer().backend_tokenizer.truncation
    assert ChatFormat(target).fingerprint() == fingerprint


def test_the_mask_token_is_chosen_in_order_and_never_added():
    tokenizer = deepcopy(tiny.spec().tokenizer())
    assert choose_mask_token(replace(tiny.spec(), vocab_size=64), tokenizer) == (47, "the tokenizer's mask token")
    tokenizer.mask_token = None
    assert choose_mask_token(replace(tiny.spec(), vocab_size=64), tokenizer)[0] == 48
    assert choose_mask_token(tiny.spec(), tokenizer) == (47, "the special token <mask>, which chats do not use")
    tokenizer.chat_template += "<mask>"
    with pytest.raises(UserError, match=r"Set drafter\.mask_token_id"):
        choose_mask_token(tiny.spec(), tokenizer)
    assert len(tokenizer) == 48


def test_the_engine_works_ahead_while_a_capture_waits_to_be_stored():
    worker = capturer(tiny.spec())
    crops = tiny.whole_crops(*(np.arange(length) % 44 for length in (9, 300, 12)))
    for crop in crops:
        worker.begin_capture([crop])
    for crop, under_way in zip(crops, (1, 1, 0), strict=True):
        _, capture = worker.finish_capture()
        assert len([result.result() for _, result in worker._capturing._begun]) == under_way
        assert_close(capture.tensors(), list(tiny.target().capture(crop.input_ids, TAPS)))
    worker.close()


@pytest.mark.parametrize("family", ["llama", "gemma2", "mistral"])
def test_a_captures_memory_is_linear_in_the_length(family, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.target.model.MASKED_TOKENS", 64)
    model = TargetModel(read_target(str(save_family(tmp_path, family))), tiny.CPU, torch.float32)
    peaks = []
    for length in (256, 768):
        with Trace(tiny.CPU) as trace:
            model.capture(np.arange(length) % 44, TAPS)
        peaks.append(trace.peak_bytes)
    assert peaks[1] < 3.3 * peaks[0]


def test_the_buffers_shrink_again_after_an_outlier(monkeypatch):
    monkeypatch.setattr("actors.capturing.MOST_SPARE_ROWS", 256)
    worker = capturer(tiny.spec())
    sizes = []
    for length in (700, *[5] * 18):
        worker.capture(tiny.whole_crops(np.arange(length) % 44))
        sizes.append(worker._capturing._lent.address.tokens)
    assert (sizes[0], sizes[-1]) == (768, 256)
    worker.close()


def test_a_long_capture_has_one_rope_throughout_where_that_changes_with_the_length(tmp_path, monkeypatch):
    half = SHAPE["head_dim"] // 2
    rope = {"rope_type": "longrope", "short_factor": [1.0] * half, "long_factor": [8.0] * half, "rope_theta": 500.0}
    phi = {"rope_parameters": rope, "original_max_position_embeddings": 16, "sliding_window": 1000}
    model = TargetModel(read_target(str(save_family(tmp_path, "phi3", **phi))), tiny.CPU, torch.float32)
    whole = model.capture(np.arange(40), TAPS)
    monkeypatch.setattr("pipeline.target.model.MASKED_TOKENS", 8)
    assert_close(model.capture(np.arange(40), TAPS), whole, atol=1e-4, rtol=1e-4)
