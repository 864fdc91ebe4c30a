"""The sizes of targets and drafters that a plan goes by."""

import json
from dataclasses import replace

import pytest
import torch

from jobs.planning.drafter import DrafterSize
from pipeline.drafters.registry import build_drafter
from pipeline.losses import fused
from pipeline.target.config import read_config
from pipeline.target.size import target_size
from pipeline.target.spec import describe
from pipeline.target.vocabulary import Vocabulary
from pipeline.training.loss import MicroBatchLoss
from tests import runs, tiny
from tests.configs import CONFIGS, dense
from tests.gpu_dry.trace import batch_of, trace_step

SMALL = dense({"vocab_size": 1000, "num_key_value_heads": 2, "head_dim": 16}, 4, 64, 128, 4)
LLAMA = CONFIGS["llama-70b-fp8"] | {"quantization_config": None}
ATTENTION, MLP, TABLES = 80 * 8192 * 18_432, 80 * 3 * 8192 * 28_672, 2 * 128_256 * 8192
NVFP4 = {"quant_algo": "NVFP4", "config_groups": {"a": {"weights": {"num_bits": 4}, "targets": ["Linear"]}}}


def size_of(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    read = read_config(folder, False)
    return target_size(describe(read, "target"), read, folder)


@pytest.mark.parametrize(
    ("name", "billions", "active"),
    [("qwen3-32b", 32.8, 31.2), ("llama-405b", 405.9, 401.7), ("qwen3.5-35b-a3b", 34.7, 2.4)],
)
def test_a_targets_size_is_the_published_one(name, billions, active, tmp_path):
    size = size_of(CONFIGS[name], tmp_path)
    assert (size.parameters / 1e9, size.active / 1e9) == pytest.approx((billions, active), rel=0.02)


def test_llama_4_has_a_shared_expert_that_no_key_names_and_a_tower(tmp_path):
    text = dense({"vocab_size": 202_048, "num_key_value_heads": 8}, 48, 5120, 8192, 40, num_local_experts=16)
    size = size_of({"model_type": "llama4", "text_config": text}, tmp_path)
    assert size.parameters - size.vision_bytes / 2 == pytest.approx(107.8e9, rel=0.001)
    assert size.active == pytest.approx(15.1e9, rel=0.005)
    assert 0.5e9 < size.vision_bytes < 2e9


def test_a_wrapper_unties_a_head_that_its_text_config_ties_by_default(tmp_path):
    def size(tied):
        return size_of({"model_type": "qwen3_vl_moe", "text_config": SMALL, "tie_word_embeddings": tied}, tmp_path)

    assert -size(True).parameters + size(False).parameters == 1000 * 64
    assert not describe(read_config(tmp_path, False), "target").tied


@pytest.mark.parametrize("config", [LLAMA, {**SMALL, "model_type": "mixtral", "num_local_experts": 8}])
def test_a_model_that_transformers_lacks_is_counted_from_its_keys(config, tmp_path):
    config = config | {"num_experts_per_tok": 2}
    built, counted = size_of(config, tmp_path), size_of(config | {"model_type": "novel"}, tmp_path)
    assert (counted.parameters, counted.active) == pytest.approx((built.parameters, built.active), rel=0.02)


def test_pruned_layers_count_as_what_is_left_of_them(tmp_path):
    kept = {"attention": {"n_heads_in_group": 8}, "ffn": {"ffn_mult": 5.25}}
    removed = {"attention": {"n_heads_in_group": None, "no_op": True}, "ffn": {"ffn_mult": None, "no_op": True}}
    half = size_of(LLAMA | {"model_type": "nemotron-nas", "block_configs": [kept, removed] * 40}, tmp_path)
    assert 2 * half.active == ATTENTION + MLP


@pytest.mark.parametrize(
    ("section", "attention", "mlp"),
    [
        ({"quant_method": "fp8"}, 1, 1),
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate", "model.layers.*.self_attn"]}, 2, 1),
        (NVFP4 | {"ignore": [f"language_model.model.layers.{layer}.self_attn*" for layer in range(80)]}, 2, 9 / 16),
        (NVFP4 | {"ignore": [r"re:.*mlp\.(gate|up|down)_proj"]}, 9 / 16, 2),
        ({"quantized_layers": {f"model.layers.{layer}.mlp": {"quant_algo": "FP8"} for layer in range(80)}}, 2, 1),
        ({"quant_method": "novel"}, 2, 2),
    ],
)
def test_what_a_config_leaves_unquantised_has_16_bits(section, attention, mlp, tmp_path):
    size = size_of(LLAMA | {"quantization_config": section}, tmp_path)
    assert 1 <= size.weight_bytes / (attention * ATTENTION + mlp * MLP + 2 * TABLES) < 1.015


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_drafters_size_is_that_of_its_parameters(kind):
    config = tiny.make_config(kind)
    assert DrafterSize(config).parameters == sum(parameter.numel() for parameter in build_drafter(config).parameters())


@pytest.mark.parametrize(("kind", "recompute"), [("dfly", False), ("dflash2", True)])
def test_a_long_sample_on_a_cpu_takes_no_more_than_is_planned(kind, recompute, monkeypatch):
    monkeypatch.setattr(fused, "_logit_buffer", lambda rows, head: head.new_empty(rows, len(head)))  # or it is unseen
    settings = runs.settings("train.anchors=60", f"train.activation_checkpointing={recompute}")
    target = replace(tiny.spec(), vocab_size=2000, hidden_size=128, head_dim=16, max_position_embeddings=8192)
    drafter = build_drafter(tiny.make_config(kind, target, proposals=7))
    drafter.tune(recompute, compile_modules=False)
    model = MicroBatchLoss(drafter, Vocabulary(*torch.zeros(2, 2000, 128)))
    batch = batch_of([6400], 60, prompt=6000)
    traced = trace_step(model, batch, settings.schedule.stages["lk"]).peak_bytes
    planned = DrafterSize(drafter.config).micro_batch_bytes(settings.train, 6400, 4, on_cpu=True)
    assert traced <= planned < 1.5 * traced
