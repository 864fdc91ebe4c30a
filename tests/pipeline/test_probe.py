"""The start-up check passes honest rounding, and fails a tap or a norm that is one off."""

import shutil
import weakref
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.testing import assert_close

from actors.engines.protocol import EngineSetup
from actors.runtime.hardware import Hardware
from actors.target_worker import TargetWorker
from pipeline.attention import cache
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.errors import UserError
from pipeline.target import first_layers
from pipeline.target.first_layers import first_layer_states
from pipeline.target.probe import check_taps, probe_tokens, typical_error
from pipeline.target.spec import read_target
from tests import runs, tiny
from tests.families import edit_config, save_family, save_fp8

TAPS = (1, 2, 4)


def honest(model, ids, taps, final):
    return taps, final


def check(spoil, dtype="float32", target=None):
    """Run the check on an engine whose captures pass through `spoil`. The reference is made from `target`."""
    capturer = TargetWorker(Hardware("cpu", dtype, 1), EngineSetup(tiny.spec(), "transformers", TAPS))
    model = capturer._engine("capture")._model
    capturer._engine("capture").capture = lambda samples, buffer: buffer.write(
        0, *spoil(model, samples[0].input_ids, *model.capture(samples[0].input_ids, TAPS))
    )
    capturer._setup = replace(capturer._setup, target=target or tiny.spec())
    return capturer.check_capture()


def with_tap(features, index, states):
    features[:, index] = states
    return features


FAULTS = {
    "a layer early": (lambda model, ids, taps, final: (model.capture(ids, (0, 1, 3))[0], final), "gives for layer 1"),
    "a layer late": (lambda model, ids, taps, final: (model.capture(ids, (2, 3, 4))[0], final), "gives for layer 1"),
    "the last a layer early": (lambda model, ids, taps, final: (model.capture(ids, (1, 2, 3))[0], final), "layer 4 is"),
    "the last a layer late": (lambda model, ids, taps, final: (model.capture(ids, (1, 2, 5))[0], final), "layer 5's"),
    "another order": (lambda model, ids, taps, final: (taps[:, [0, 2, 1]], final), "gives for layer 2 .* layer 4's"),
    "a token late": (lambda model, ids, taps, final: (taps.roll(1, 0), final), "gives for layer 1"),
    "garbage": (lambda model, ids, taps, final: (torch.randn_like(taps), final), "gives for layer 1"),
    "an empty tap": (lambda model, ids, taps, final: (with_tap(taps, 2, 0), final), "layer 4 is empty"),
    "one tap twice": (lambda model, ids, taps, final: (with_tap(taps, 1, taps[:, 2]), final), "layers 2 and 4"),
    "a norm too many": (lambda model, ids, taps, final: (taps, model.decoder.norm(final)), "The head, applied"),
    "a norm too few": (lambda model, ids, taps, final: (taps, model.capture(ids, (5,))[0][:, 0]), "The head, applied"),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_honest_engine_passes(dtype):
    assert check(honest, dtype) is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_engine_is_refused(fault, dtype):
    spoil, message = FAULTS[fault]
    with pytest.raises(UserError, match=message):
        check(spoil, dtype)


def test_one_huge_token_neither_hides_a_wrong_layer_nor_fails_a_right_one():
    right = torch.randn(40, 32)
    right[0] *= 1000
    assert typical_error(torch.cat([right[:1] * 1.3, right[1:]]), right) == 0
    assert typical_error(right + 0.4 * torch.randn(40, 32), right) > 0.3


@pytest.mark.parametrize(("rounding", "quantised"), [(0.15, False), (0.4, True)])
def test_deep_down_a_right_tap_passes_and_its_neighbours_do_not_though_they_differ_by_less(rounding, quantised):
    torch.manual_seed(0)
    reference = torch.randn(64, 1024) + 0.05 * torch.randn(63, 64, 1024).cumsum(0)

    def check_layer_60(layer):
        states = reference[layer + 1] * (1 + rounding * torch.randn(64, 1024))
        return check_taps(states.bfloat16()[:, None], [60], reference, "an", quantised)

    assert check_layer_60(60) == []
    for layer in (59, 61):
        with pytest.raises(UserError, match=f"nearer to layer {layer}'s"):
            check_layer_60(layer)


def test_an_unexpected_error_stops_the_job_and_a_missing_library_does_not(monkeypatch):
    def fail(*arguments):
        raise error

    monkeypatch.setattr(first_layers, "residual_of", fail)
    error = KeyError("surprise")
    with pytest.raises(UserError, match=r"start-up check failed .*KeyError: 'surprise'"):
        check(honest)
    error = ImportError("It needs a library.")
    assert check(honest).endswith("could not run the target (It needs a library).")


def test_what_was_not_compared_is_said(model, monkeypatch):
    unknown = read_target(str(edit_config(model, model_type="of_tomorrow")))
    assert check(honest, target=unknown).startswith("The taps were not compared with Transformers'")

    def four_fit(target, ids, layers, *rest):
        return first_layer_states(target, ids, 4, *rest)

    with monkeypatch.context() as patched:
        patched.setattr("actors.target_worker.first_layer_states", four_fit)
        assert check(honest).startswith("The taps from layer 4 on were not compared")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    assert "too large for the free memory" in check(honest)


@pytest.mark.parametrize("family", ["fp8", "qwen3_moe", "gemma4_text"])
def test_a_large_target_is_loaded_a_layer_at_a_time(family, tmp_path, monkeypatch):
    folder = tmp_path / "target"
    if family == "fp8":
        save_fp8(folder)
    else:  # Gemma's last layers use the keys of earlier ones
        save_family(folder, family, **({"num_kv_shared_layers": 2} if family == "gemma4_text" else {}))
    target = read_target(str(folder))
    ids = probe_tokens(target)
    whole = first_layer_states(target, ids, 6, torch.float32)
    loaded = weakref.WeakSet()
    counts = []
    monkeypatch.setattr(first_layers, "LOADED_BYTES", 1)
    monkeypatch.setattr(first_layers, "check_all_loaded", counting(loaded, first_layers.check_all_loaded))
    assert_close(
        first_layer_states(target, ids, 6, torch.float32, after_layer=lambda: counts.append(len(loaded))), whole
    )
    assert counts == [1, 2, 2, 2, 2, 2]  # the first stays


def counting(loaded, check_all_loaded):
    def checked(target, report, model, decoder, depth):
        loaded.update(layer for layer in decoder.layers if list(layer.parameters()))
        check_all_loaded(target, report, model, decoder, depth)

    return checked


def test_the_reference_needs_only_the_first_layers(tmp_path):
    from safetensors.torch import save_file

    folder = shutil.copytree(tiny.TARGET, tmp_path / "target")
    weights = runs.load_file(tiny.TARGET / "model.safetensors")
    # Loading any of these would fail on its shape.
    weights |= {name: torch.zeros(1) for name in weights if ".layers." in name and int(name.split(".")[2]) >= 3}
    save_file(weights, folder / "model.safetensors")
    ids = probe_tokens(tiny.spec())
    states = first_layer_states(read_target(str(folder)), ids, 3, torch.float32)
    assert_close(states[1:].transpose(0, 1), tiny.target().capture(ids, (0, 1, 2))[0], atol=1e-4, rtol=1e-4)


def test_decoding_and_capture_never_offer_cudnn(monkeypatch):
    offered = []
    attend = cache.F.scaled_dot_product_attention

    def watch(*arguments, **options):
        offered.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(cache.F, "scaled_dot_product_attention", watch)
    tiny.decoder().decode([Request(tiny.prompts()[0])], DecodeOptions(4), tiny.golden_drafter("dflash"))
    tiny.target().capture(probe_tokens(tiny.spec()), TAPS)
    assert set(offered) == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()
