"""Each drafter trains for 20 compiled steps on a random target, without Ray or DeepSpeed. A step is one micro-batch."""

import copy
import math
import statistics
import time

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoConfig, AutoModelForCausalLM

from pipeline.drafters.registry import build_drafter
from pipeline.target.vocabulary import Vocabulary
from pipeline.training.loss import MicroBatchLoss
from tests import tiny
from tests.gpu.flops import attention_flops, peak_flops, product_flops
from tests.gpu.setting import BETAS, CLIP, DEVICE, LEARNING_RATE, MARKS, ON_GPU, RECIPE, SCHEDULE

pytestmark = MARKS
STEPS = 20
COMPILING_STEPS = 2  # a full micro-batch and a shorter one. Later ones take turns likewise, at new lengths
RISING_STEPS = 200  # the rate's warm-up in a run of 5,000 steps


@pytest.fixture(scope="module")
@torch.no_grad()
def target():
    """Return a random Qwen3's vocabulary, and its states [samples, length, ...] for the recipe's tokens."""
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3", num_hidden_layers=RECIPE.depth, **RECIPE.sizes)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    output = model.model(torch.tensor(RECIPE.tokens(), device=DEVICE), output_hidden_states=True, use_cache=False)
    features = torch.stack([output.hidden_states[tap + 1] for tap in RECIPE.config("dflash").taps], 2)
    vocabulary = Vocabulary(model.get_input_embeddings().weight.detach(), model.lm_head.weight.detach())
    return vocabulary, features, output.last_hidden_state


def clock():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class Training:
    """bf16 weights, with fp32 copies that AdamW updates, as a trainer has."""

    def __init__(self, config, target):
        torch.manual_seed(0)
        vocabulary, *self._states = target
        with DEVICE:
            exact = build_drafter(config)
        self.drafter = copy.deepcopy(exact).bfloat16()
        self.drafter.tune(recompute_layers=False, compile_modules=True)
        self._model = MicroBatchLoss(self.drafter, vocabulary)
        self._exact = list(exact.parameters())
        self._adam = torch.optim.AdamW(self._exact, betas=BETAS, weight_decay=0.0, fused=True)

    def step(self, batch, objective, rate):
        # The target is causal, so a sample that is cut short keeps its states.
        lengths = np.diff(batch.offsets)
        states = [torch.cat([one[:n] for one, n in zip(whole, lengths, strict=True)]) for whole in self._states]
        totals = objective.denominators(batch.valid_counts, self.drafter.config.proposals)
        graphs = counters["stats"]["unique_graphs"]
        start = clock()
        loss, _ = self._model(batch, *states, objective, totals)
        loss.backward()
        middle = clock()
        norm = self._update(rate)
        return {
            "update_seconds": clock() - middle,
            "seconds": middle - start,
            "tokens": len(batch.input_ids),
            "blocks": len(batch.anchors),
            "flops": product_flops(self.drafter, batch) + attention_flops(self.drafter.config, batch),
            "loss": loss.item(),
            "gradient_norm": norm.item(),
            "graphs": counters["stats"]["unique_graphs"] - graphs,
        }

    @torch.no_grad()
    def _update(self, rate):
        pairs = list(zip(self._exact, self.drafter.parameters(), strict=True))
        for exact, rounded in pairs:
            exact.grad = rounded.grad.float()
            rounded.grad = None
        norm = torch.nn.utils.clip_grad_norm_(self._exact, CLIP)
        self._adam.param_groups[0]["lr"] = rate
        self._adam.step()
        for exact, rounded in pairs:
            rounded.copy_(exact)
        return norm


def measurements(steps):
    """Sum up the full micro-batches after the warm-up."""
    full = steps[COMPILING_STEPS::2]
    rate = statistics.median(step["flops"] / step["seconds"] for step in full)
    peak = peak_flops(torch.cuda.get_device_name()) if ON_GPU else None
    return {
        "step_seconds": statistics.median(step["seconds"] for step in full),
        "update_seconds": statistics.median(step["update_seconds"] for step in full),
        "tflops": rate / 1e12,
        "mfu": rate / peak if peak else None,
        "peak_memory_gb": torch.cuda.max_memory_allocated() / 1e9 if ON_GPU else None,
        "warm_up_seconds": sum(step["seconds"] for step in steps[:COMPILING_STEPS]),
        "recompiles": sum(step["graphs"] for step in steps[COMPILING_STEPS:]),
    }


def headline(figures):
    forms = {
        "step_seconds": "{:.3f} s a step",
        "mfu": "MFU {:.0%}",
        "peak_memory_gb": "{:.1f} GB",
        "recompiles": "{} graphs after warm-up",
        "loss_before": "loss {:.3f} before",
        "loss_after": "{:.3f} after",
    }
    return ", ".join(form.format(figures[name]) for name, form in forms.items() if figures[name] is not None)


@pytest.mark.parametrize("kind", sorted(tiny.KINDS, key=lambda kind: kind != "dfly"))
def test_twenty_steps(kind, target, record_property):
    torch.compiler.reset()
    torch._logging.set_logs(recompiles=True)  # the log then says why
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    training = Training(RECIPE.config(kind), target)
    steps = []
    record_property("steps", steps)
    for step in range(STEPS):
        batch = RECIPE.micro_batch(seed=step, full=step % 2 == 0)
        steps.append(
            training.step(batch, SCHEDULE.span_at(step, STEPS).stage, LEARNING_RATE * (step + 1) / RISING_STEPS)
        )
        print(steps[-1])  # which the log keeps, should the process die
    again = training.step(RECIPE.micro_batch(seed=0), SCHEDULE.span_at(0, STEPS).stage, 0.0)

    figures = {**measurements(steps), "loss_before": steps[0]["loss"], "loss_after": again["loss"]}
    for name, value in {**figures, "headline": headline(figures)}.items():
        record_property(name, value)
    assert all(math.isfinite(step["loss"]) and 0 < step["gradient_norm"] < math.inf for step in steps)
    assert figures["loss_after"] < figures["loss_before"]
    assert steps[0]["graphs"] > 0 or torch._dynamo.config.disable
    assert figures["recompiles"] == 0, f"graphs compiled in each step: {[step['graphs'] for step in steps]}"
