"""The target's side on a GPU: every family, pinned capture buffers, and sampling."""

import pytest
import torch

from pipeline.blocks import MicroBatch
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.decoding.sampling import Sampling
from pipeline.target.model import TargetModel
from pipeline.target.spec import read_target
from tests import tiny
from tests.families import FAMILIES, WRAPPERS, save_family
from tests.gpu.setting import DEVICE, MARKS
from tests.targets import TAPS, assert_same_as_the_models_own, capturer

pytestmark = MARKS


@pytest.mark.parametrize("family", [*FAMILIES, *WRAPPERS])
def test_capture_teacher_and_decoding_equal_the_models_own(family, tmp_path, monkeypatch):
    assert_same_as_the_models_own(family, tmp_path, monkeypatch, DEVICE)


@pytest.mark.parametrize("family", [*FAMILIES, *WRAPPERS])
def test_the_start_up_check_passes_in_bf16(family, tmp_path):
    target = read_target(str(save_family(tmp_path, family, spread=0.02)))
    assert capturer(target, "bfloat16", DEVICE.type).check_capture() is None


def test_captures_stay_exact_while_the_pinned_buffers_grow():
    worker = capturer(tiny.spec(), "bfloat16", DEVICE.type)
    model = TargetModel(tiny.spec(), DEVICE, torch.bfloat16)
    for samples in (1, 4, 12, 2):
        batch = MicroBatch.join([tiny.random_batch((100,), seed=seed) for seed in range(samples)])
        receipt, capture = worker.capture(tiny.whole_crops(*batch.samples()))
        alone = zip(*(model.capture(sample, TAPS) for sample in batch.samples()), strict=True)
        assert receipt.finite
        assert all(torch.equal(ours, torch.cat(own).cpu()) for ours, own in zip(capture.tensors(), alone, strict=True))
    worker.close()


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_sampling_with_a_drafter_draws_what_it_does_on_the_cpu(kind):
    requests = [Request(prompt, seed=seed) for seed, prompt in enumerate(tiny.prompts())]
    options = DecodeOptions(12, sampling=Sampling(temperature=0.8, top_k=20, top_p=0.9))
    drafter = tiny.random_drafter(kind)
    expected = tiny.decoder().decode(requests, options, drafter)
    ours = Decoder(TargetModel(tiny.spec(), DEVICE, torch.float32)).decode(requests, options, drafter.to(DEVICE))
    assert [one.output_ids for one in ours] == [one.output_ids for one in expected]
