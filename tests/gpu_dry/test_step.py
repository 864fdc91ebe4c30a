"""A micro-batch of each Qwen3-8B recipe on the meta device. `trace_step` raises at any fault that it sees."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from jobs.planning.drafter import DrafterSize
from pipeline.drafters import dfly
from tests import runs, tiny
from tests.configs import save_config
from tests.gpu_dry.plans import check_plan
from tests.gpu_dry.trace import (
    fullest_micro_batch,
    largest_micro_batches,
    meta_as_gpu,
    meta_model,
    micro_batch,
    recipe_model,
    trace_step,
)

pytestmark = pytest.mark.gpu_dry
GB = 1e9
USABLE = 0.85 * 80 * GB  # of an 80 GB card, leaving the rest to CUDA contexts, NCCL and fragmentation
TARGET_WEIGHTS = 16.4 * GB
TARGET_CACHE_PER_TOKEN = 36 * 2 * 8 * 128 * 2  # layers, key and value, heads, head size, bytes
ENGINE_WORKSPACE = 4 * GB
SHARED_CACHE_TOKENS = 32_768  # more than an engine takes for the recipes' longest sample


def recipe(kind, *overrides):
    return runs.settings("experiment=qwen3_8b_dfly", f"drafter={kind}", *overrides)


def memory_needed(model, trace, settings, held):
    """Return the bytes on a trainer's GPU at the peak of a micro-batch."""
    parameters = sum(parameter.numel() for parameter in model.parameters())
    config = model.drafter.config
    training = parameters * held(settings.cluster.trainers)
    vocabulary = 2 * config.vocab_size * config.hidden_size * 2
    next_capture = settings.train.row_tokens * (len(config.taps) + 1) * config.hidden_size * 2
    total = training + vocabulary + next_capture + trace.peak_bytes
    if settings.cluster.share_gpu:
        total += TARGET_WEIGHTS + ENGINE_WORKSPACE + TARGET_CACHE_PER_TOKEN * SHARED_CACHE_TOKENS
    return total


def assert_planned_bounds_traced(model, settings):
    for recompute, longest in ((False, 9000), (True, 4096), (True, 131_072)):
        train = replace(settings.train, activation_checkpointing=recompute)
        model.drafter.recompute_layers = recompute
        batches = largest_micro_batches(train, longest)
        traced = max(trace_step(model, batch, settings.schedule.stages["e2e_tv"]).peak_bytes for batch in batches)
        planned = DrafterSize(model.drafter.config).micro_batch_bytes(train, longest)
        assert traced <= planned < (1.25 if recompute else 1.1) * traced, (recompute, longest)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_both_stages_stay_on_the_device_and_fit_every_layout(kind, compiled, held):
    settings = recipe(kind, f"train.compile={compiled}")
    with meta_as_gpu():
        model = recipe_model(settings)
        traces = [
            trace_step(model, fullest_micro_batch(settings), stage) for stage in settings.schedule.stages.values()
        ]
        with torch.compiler.set_stance("fail_on_recompile"):
            trace_step(model, micro_batch([900, 331], settings), settings.schedule.stages["lk"])
        assert_planned_bounds_traced(model, settings)
    for trace in traces:
        assert bool(trace.graphs) == compiled
        assert trace.peak_bytes > 5 * GB
        for layout in ("single_gpu", "node8", "multinode"):
            assert memory_needed(model, trace, recipe(kind, f"cluster={layout}"), held) < USABLE


def test_a_sliding_drafter_with_recomputed_layers_needs_less_memory():
    peaks = []
    for recompute in (False, True):
        settings = recipe(
            "dflash2",
            "train.compile=false",
            "drafter.sliding_window=2048",
            f"train.activation_checkpointing={recompute}",
        )
        with meta_as_gpu():
            trace = trace_step(recipe_model(settings), fullest_micro_batch(settings), settings.schedule.stages["lk"])
        peaks.append(trace.peak_bytes)
    assert peaks[1] < peaks[0] / 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x * x.sum().item(), "makes the host wait"),
        (lambda x: x * x[x > 0].sum(), "makes the host wait"),
        (lambda x: x * x.cpu().sum(), "makes the host wait"),
        (lambda x: x * torch.ones(1).to(x.device), "makes the host wait"),
        (lambda x: x + torch.zeros(x.shape[-1]), "mixes devices"),
    ],
    ids=["item", "mask", "download", "blocking upload", "cpu tensor"],
)
def test_a_mistake_in_the_step_is_caught(mistake, message):
    settings = recipe("dflash", "train.compile=false", "drafter.layers=1")
    with meta_as_gpu():
        model = recipe_model(settings)
        model.drafter.norm.register_forward_hook(lambda module, inputs, output: mistake(output))
        with pytest.raises(AssertionError, match=message):
            trace_step(model, fullest_micro_batch(settings), settings.schedule.stages["lk"])


def test_a_degenerate_product_is_caught(monkeypatch):
    monkeypatch.setattr(dfly, "mix_taps", lambda logits, features: logits.softmax(-1) @ features)
    settings = recipe("dfly", "train.compile=false")
    with meta_as_gpu(), pytest.raises(AssertionError, match="degenerate"):
        trace_step(recipe_model(settings), fullest_micro_batch(settings), settings.schedule.stages["lk"])


@pytest.mark.parametrize(
    ("name", "gpu", "gpus", "overrides"),
    [
        ("llama-70b-fp8", "h100", 8, ["drafter=dflash2"]),
        ("qwen3-32b", "h100", 8, ["data.max_length=32768", "train.compile=false"]),
        ("qwen3.5-35b-a3b", "h200", 16, ["data.max_length=20000", "train.compile=false", "drafter=dflash"]),
        ("qwen3-1.7b", "rtx4090", 1, ["plan.serve_with=llamacpp", "train.compile=false"]),
    ],
)
def test_a_plan_that_fits_has_a_trainer_that_fits_in_the_trace(name, gpu, gpus, overrides, held, tmp_path):
    planned, traced, limit = check_plan(save_config(name, tmp_path / "target"), gpu, gpus, overrides, held, tmp_path)
    print(f"{name}: planned {planned:.1f} GB, traced {traced:.1f} GB")
    assert traced <= planned < 1.1 * traced
    assert traced < limit


def test_the_frequent_head_saves_products_and_memory():
    settings = recipe("dspark", "train.compile=false", "drafter.layers=1")
    with meta_as_gpu():
        model = meta_model(recipe_model(settings).drafter.config, settings, frequent_tokens=np.arange(32_768))
        step = (model, fullest_micro_batch(settings), settings.schedule.stages["lk"])
        whole, frequent = trace_step(*step), trace_step(*step, whole_head=False)
    assert frequent.product_flops < whole.product_flops
    assert frequent.peak_bytes <= whole.peak_bytes
