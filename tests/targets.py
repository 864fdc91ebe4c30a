"""Checks of a target that run on the CPU and the GPU alike."""

import numpy as np
import torch
from torch.testing import assert_close

from actors.engines.protocol import EngineSetup
from actors.runtime.hardware import Hardware
from actors.target_worker import TargetWorker
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.decoding.sequence import Sequence
from pipeline.decoding.target_cache import OwnCache, SharedCache
from pipeline.drafters.registry import build_drafter
from pipeline.target.loading import auto_class, load_config
from pipeline.target.model import TargetModel
from pipeline.target.spec import read_target
from pipeline.target.vocabulary import load_vocabulary
from tests import tiny
from tests.families import save_family

TAPS = (0, 2, 4)
KEEP_THEIR_OWN_CACHE = ("qwen3_5_text", "nemotron_h", "gpt_oss", "deepseek_v3", "lfm2")


def capturer(target, dtype="float32", device="cpu"):
    return TargetWorker(Hardware(device, dtype, 1), EngineSetup(target, "transformers", TAPS))


def proposing(answers, propose=Sequence.propose):
    """Propose the known answers, by the length of their prompts, but wrongly at every fifth position."""

    def replaced(sequence, scores, confidence):
        place = len(sequence.generation.output_ids) + len(sequence._block)
        token = [*answers[sequence._prompt_length], 0, 0, 0][place]
        return propose(sequence, torch.eye(len(scores))[token if place % 5 else (token + 1) % 40], confidence)

    return replaced


@torch.no_grad()
def assert_same_as_the_models_own(family, folder, monkeypatch, device=tiny.CPU):
    """Compare the capture, the teacher and decoding with proposals."""
    target = read_target(str(save_family(folder, family)))
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert target.stop_ids == (43, 46)
    capturer(target, device=device.type).check_capture()

    own = auto_class(load_config(folder, False)).from_pretrained(folder, attn_implementation="eager").to(device)
    model = TargetModel(target, device, torch.float32)
    shared = load_vocabulary(target, device, torch.float32)
    ids = torch.arange(2, 30, device=device)
    expected = own(input_ids=ids[None], output_hidden_states=True)
    features, final_hidden = model.capture(np.arange(2, 30), TAPS)
    assert_close(features, torch.stack([expected.hidden_states[tap + 1][0] for tap in TAPS], 1), atol=1e-3, rtol=1e-4)
    # Both as for a long sample, where a target that needs a mask runs in pieces.
    monkeypatch.setattr("pipeline.target.model.MASKED_TOKENS", 9)
    monkeypatch.setattr("pipeline.attention.cache.MASKED_QUERIES", 4)
    kept = [1, 2, 8, 9, 27]
    cropped = model.capture(np.arange(2, 30), TAPS, np.array(kept))
    assert_close(cropped, (features[kept], final_hidden[kept]), atol=1e-3, rtol=1e-4)
    assert_close(shared.teacher_logits(final_hidden), expected.logits[0], atol=1e-4, rtol=1e-4)
    assert_close(shared.embed(ids, scaled=True), own.get_input_embeddings()(ids))

    answers = {}
    for prompt in tiny.prompts():
        generated = own.generate(input_ids=ids.new_tensor([prompt]), max_new_tokens=14, eos_token_id=[43, 46])
        answers[len(prompt)] = generated[0, len(prompt) :].tolist()
    monkeypatch.setattr(Sequence, "propose", proposing(answers))
    decoder = Decoder(model)
    drafter = build_drafter(tiny.make_config("dfly", target)).to(device)
    generations = decoder.decode([Request(p) for p in tiny.prompts()], DecodeOptions(14, batch_size=2), drafter)
    assert [generation.output_ids for generation in generations] == list(answers.values())
    assert {0, 3} <= {one.accepted for generation in generations for one in generation.rounds}
    assert decoder.make_cache.func is (OwnCache if family in KEEP_THEIR_OWN_CACHE else SharedCache)
