"""Each drafter's loss and gradients as a trainer computes them, against plain attention and the dense head."""

import copy
from functools import partial

import pytest
import torch

from pipeline.drafters.registry import build_drafter
from pipeline.losses.fused import fused_head
from pipeline.target.vocabulary import Vocabulary
from pipeline.training.loss import MicroBatchLoss
from tests import tiny
from tests.gpu.references import assert_within_rounding, plain_attention, plain_head
from tests.gpu.setting import BOTH_STAGES, DEVICE, MARKS, RECIPE, random_tensor

pytestmark = MARKS
LAYERS = 2  # the layers are alike, and the activations of five in fp32 would crowd the GPU
WAYS = {"eager": (False, False), "recomputed": (True, False), "compiled": (False, True), "both": (True, True)}


def loss_and_gradients(drafter, head):
    torch.manual_seed(0)
    config = drafter.config
    dtype = drafter.fc.weight.dtype
    batch = RECIPE.micro_batch()
    width = config.hidden_size
    table = random_tensor(config.vocab_size, width, spread=width**-0.5).to(dtype)
    features = random_tensor(len(batch.input_ids), len(config.taps), width).to(dtype)
    final_hidden = random_tensor(len(batch.input_ids), width).to(dtype)
    totals = BOTH_STAGES.denominators(batch.valid_counts, config.proposals)
    model = MicroBatchLoss(drafter, Vocabulary(table, table), head)
    loss, _ = model(batch, features, final_hidden, BOTH_STAGES, totals)
    loss.backward()
    # The error of a few numbers is a matter of luck, so the norms' weights and the like count as one tensor.
    gradients = {name: parameter.grad for name, parameter in drafter.named_parameters()}
    small = [gradients.pop(name).flatten() for name in list(gradients) if gradients[name].numel() <= 4 * width]
    return {"loss": loss.detach(), "small parameters": torch.cat(small), **gradients}


@pytest.fixture(scope="module", params=tiny.KINDS)
def drafter(request):
    torch.manual_seed(0)
    with DEVICE:
        drafter = build_drafter(RECIPE.config(request.param, layers=LAYERS))
    for parameter in drafter.parameters():  # weights at one or zero would hide a part from the gradients
        parameter.data += random_tensor(*parameter.shape, spread=0.005)
    return drafter.bfloat16()


@pytest.fixture(scope="module")
def references(drafter):
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        plain = copy.deepcopy(drafter).to(dtype)
        plain.forward = partial(plain.forward, path=plain_attention)
        results.append(loss_and_gradients(plain, plain_head))
        del plain.forward  # or the cycle would keep its weights on the GPU
    return results


@pytest.mark.parametrize("way", WAYS)
def test_gradients(drafter, references, way, record_property):
    torch.compiler.reset()  # or, past its limit of variants for a function, torch would run the layers uncompiled
    ours = copy.deepcopy(drafter)
    ours.tune(*WAYS[way])
    assert_within_rounding(loss_and_gradients(ours, fused_head), *references, record_property)
