from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pipeline.blocks import MicroBatch
from pipeline.losses.dense import dense_head
from pipeline.losses.fused import fused_head
from pipeline.losses.head import HeadInput
from pipeline.losses.passes import TorchPasses
from pipeline.losses.terms import TERMS, Objective
from pipeline.target.vocabulary import Vocabulary
from pipeline.training.loss import MicroBatchLoss
from tests import tiny
from tests.heads import assert_same_as_dense, loss_and_gradients, tv_gradient_error


@pytest.mark.parametrize("weighting", ["decay", "dpace"])
@pytest.mark.parametrize("term", [*TERMS, "all"])
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_fused_equals_dense(kind, term, weighting):
    terms = {name: 0.3 + index for index, name in enumerate(TERMS)} if term == "all" else {term: 1.0}
    drafter = tiny.random_drafter(kind)
    batch = tiny.random_batch()
    objective = Objective(terms, weighting)
    assert set(batch.valid_counts) == {1, 2, 3}
    ours = loss_and_gradients(drafter, batch, objective, partial(fused_head, chunk_rows=16))
    assert_close(ours, loss_and_gradients(drafter, batch, objective, dense_head), atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("chunk_rows", [1, 20, 1000])
def test_any_chunk_size_with_bias_candidates_and_a_capped_teacher(chunk_rows):
    assert_same_as_dense(Objective(dict.fromkeys(TERMS, 1.0)), 301, TorchPasses, chunk_rows=chunk_rows)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_packing_does_not_change_the_update(kind):
    drafter = tiny.random_drafter(kind)
    objective = Objective({"lk_hybrid": 1, "e2e_tv": 1})
    parts = [tiny.random_batch((length,), seed=length) for length in (9, 17, 12)]
    whole = MicroBatch.join(parts)
    totals = objective.denominators(whole.valid_counts, 3)
    model = MicroBatchLoss(drafter, tiny.vocabulary())
    states = [tiny.random_states(part, seed=index) for index, part in enumerate(parts)]
    apart = sum(model(part, *state, objective, totals)[0] for part, state in zip(parts, states, strict=True))
    packed = model(whole, *map(torch.cat, zip(*states, strict=True)), objective, totals)[0]
    gradients = [torch.autograd.grad(loss, list(drafter.parameters())) for loss in (apart, packed)]
    assert_close((apart, gradients[0]), (packed, gradients[1]), atol=2e-5, rtol=1e-3)


def test_memory_kept_for_backward_does_not_grow_with_the_vocabulary():
    def kept(anchors, vocab):
        batch = tiny.whole_batch(np.arange(200), np.arange(anchors), 3)
        objective = Objective({"lk_hybrid": 1})
        sizes = []
        head = torch.randn(vocab, 16)
        hidden = torch.randn(anchors, 3, 16, requires_grad=True)
        totals = objective.denominators(batch.valid_counts, 3)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            fused_head(HeadInput(hidden), batch, torch.randn(200, 16), Vocabulary(head, head), objective, totals)
        return sum(sizes)

    assert kept(128, 50_000) == kept(128, 500) < 50_000
    assert kept(128, 50_000) <= 4 * kept(32, 50_000)


def test_bf16_tv_gradient_is_within_a_percent_of_float64():
    assert tv_gradient_error(TorchPasses) < 0.01


@pytest.mark.gpu_dry
def test_recomputing_and_compiling_change_no_gradient():
    batch = tiny.random_batch()
    objective = Objective({"lk_hybrid": 1})
    tuned = tiny.random_drafter("dfly")
    tuned.tune(recompute_layers=True, compile_modules=True)
    with torch.compiler.set_stance(force_backend="aot_eager"):  # the default backend needs a C++ compiler, and a minute
        ours = loss_and_gradients(tuned, batch, objective, fused_head)
    assert_close(ours, loss_and_gradients(tiny.random_drafter("dfly"), batch, objective, fused_head))
