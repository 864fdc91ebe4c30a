import json
import re
from collections import Counter, deque
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from jobs.reporting.samples import token_roles
from pipeline.attention.cache import KVCache
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.estimate import Answer, expected_accepted_counts
from pipeline.decoding.requests import DecodeOptions, Grammar, Request
from pipeline.decoding.sampling import Sampler, Sampling
from pipeline.decoding.statistics import acceptance
from pipeline.target.model import TargetModel
from pipeline.target.spec import read_target
from tests import tiny
from tests.characters import CHARACTERS, SCHEMA, save_character_target

PROMPT = tiny.prompts()[0]
DRAWS = 1200
LENGTH = 4


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    folder = save_character_target(tmp_path_factory.mktemp("speller") / "target")
    return Decoder(TargetModel(read_target(str(folder)), tiny.CPU, torch.float32))


def text(generation):
    return "".join(CHARACTERS[token] for token in generation.output_ids[: -1 if generation.finished else None])


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_length_limits_and_stop_tokens_end_a_block(kind, monkeypatch):
    drafter = tiny.golden_drafter(kind)
    whole = tiny.decoder().decode([Request(PROMPT)], DecodeOptions(24))[0].output_ids
    for limit in range(1, 14):
        (generation,) = tiny.decoder().decode([Request(PROMPT)], DecodeOptions(limit), drafter)
        assert (generation.output_ids, generation.finished) == (whole[:limit], False)
    for stop in set(whole):
        monkeypatch.setattr(tiny.target(), "spec", replace(tiny.spec(), stop_ids=(stop,)))
        (generation,) = tiny.decoder().decode([Request(PROMPT)], DecodeOptions(24), drafter)
        assert (generation.output_ids, generation.finished) == (whole[: whole.index(stop) + 1], True)


def test_the_caches_hold_what_is_decoded_and_not_what_might_be(monkeypatch):
    sizes = []

    def measured(*arguments, layer=KVCache.layer):
        stored = layer(*arguments)
        sizes.append(stored.shape[1] * stored.shape[3])
        return stored

    monkeypatch.setattr(KVCache, "layer", measured)
    monkeypatch.setattr(tiny.target(), "spec", replace(tiny.spec(), stop_ids=()))
    requests = [*[Request(PROMPT, room=3)] * 15, Request(PROMPT, room=200)]
    drafter = tiny.golden_drafter("dflash")
    *_, long = tiny.decoder().decode(requests, DecodeOptions(100_000, batch_size=64), drafter)
    assert max(sizes) < 16 * 200 / 4  # not even the longest answer for each
    logits = tiny.target().own_logits(np.array(PROMPT + long.output_ids))
    assert (len(long.output_ids), long.output_ids) == (200, logits[len(PROMPT) - 1 : -1].argmax(-1).tolist())


def test_a_late_request_does_not_wait_for_a_long_answer():
    waiting = deque([Request(PROMPT)])
    passes = tiny.decoder().passes(waiting, DecodeOptions(24, batch_size=2))
    assert next(passes) == {}
    waiting.append(Request(PROMPT, room=2))
    (late,), (long,) = (list(ended.values()) for ended in passes if ended)
    assert late.output_ids == long.output_ids[:2] != long.output_ids


def test_the_confidence_threshold_shortens_blocks_and_not_the_output():
    def decode(threshold):
        options = DecodeOptions(24, confidence_threshold=threshold)
        return tiny.decoder().decode([Request(PROMPT)], options, tiny.golden_drafter("dspark"))[0]

    every = decode(0)
    some = decode(0.45)
    none = decode(1)
    assert every.output_ids == some.output_ids == none.output_ids
    assert [{len(one.proposed) for one in generation.rounds} for generation in (every, none)] == [{4}, {0}]
    assert len({len(one.proposed) for one in some.rounds}) > 1


GRAMMARS = {
    Grammar("json_schema", json.dumps(SCHEMA)): lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None,
    Grammar("regex", "[a-m]{9}:[0-9]{2}"): re.compile("[a-m]{9}:[0-9]{2}").fullmatch,
    Grammar("ebnf", 'root ::= "[" item "," item "]"\nitem ::= [a-z] [a-z] | "7"'): re.compile(
        r"\[(\w\w|7),(\w\w|7)\]"
    ).fullmatch,
}


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_greedy_output_under_a_grammar_equals_plain_decoding(kind, speller):
    requests = [Request(prompt, grammar=grammar) for grammar in GRAMMARS for prompt in tiny.prompts()]
    options = DecodeOptions(60, batch_size=4)
    lengths = []
    plain = speller.decode(requests, options)
    assert sum(generation.finished for generation in plain) > 6
    assert all(GRAMMARS[r.grammar](text(g)) for r, g in zip(requests, plain, strict=True) if g.finished)
    for mask_drafter in (False, True):
        ours = speller.decode(requests, replace(options, mask_drafter=mask_drafter), tiny.golden_drafter(kind))
        assert [generation.output_ids for generation in ours] == [generation.output_ids for generation in plain]
        lengths.append(acceptance([generation.accepted_counts for generation in ours]).accept_length)
    assert lengths[1] > lengths[0]


def exact_distribution(sampling, allowed):
    """Of whole sequences, from the target's own forward pass and Transformers' own top-k and top-p."""
    sequences = {(): 1.0}
    for _ in range(LENGTH):
        longer = {}
        for sequence, chance in sequences.items():
            logits = tiny.target().own_logits(np.array(PROMPT + list(sequence)))[-1:] / sampling.temperature
            logits[:, [token for token in range(48) if token not in allowed]] = -torch.inf
            logits = TopPLogitsWarper(sampling.top_p)(None, TopKLogitsWarper(sampling.top_k or 48)(None, logits))
            longer |= {(*sequence, t): chance * p for t, p in enumerate(logits.softmax(-1)[0].tolist()) if p}
        sequences = longer
    return sequences


def misfit(decoder, kind, sampling, grammar=None, **options):
    """Pearson's statistic in standard deviations above its mean. A right sampler passes 4 once in some thousands."""
    exact = exact_distribution(sampling, [CHARACTERS.index(c) for c in "cdv"] if grammar else range(48))
    requests = [Request(PROMPT, seed, grammar) for seed in range(DRAWS)]
    generations = decoder.decode(requests, DecodeOptions(LENGTH, sampling, 200, **options), tiny.golden_drafter(kind))
    counts = Counter(tuple(generation.output_ids) for generation in generations)
    assert any(one.accepted for generation in generations for one in generation.rounds)
    cells = [(counts.pop(sequence, 0), DRAWS * chance) for sequence, chance in exact.items() if DRAWS * chance >= 8]
    cells.append((counts.total(), max(DRAWS - sum(expected for _, expected in cells), 0.1)))
    assert len(cells) > 10
    return (sum((seen - expected) ** 2 / expected for seen, expected in cells) - len(cells)) / (2 * len(cells)) ** 0.5


FEW = Sampling(1.5, top_k=4, top_p=0.9)
LETTERS = Grammar("regex", "[cdv]{9}")


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_sampled_sequences_follow_the_target(kind, speller):
    assert misfit(speller, kind, FEW, confidence_threshold=0.3 * (kind == "dspark")) < 4


@pytest.mark.parametrize("mask_drafter", [False, True])
def test_sampled_sequences_follow_the_target_under_a_grammar(mask_drafter, speller):
    assert misfit(speller, "dfly", Sampling(3.0), LETTERS, mask_drafter=mask_drafter) < 4


def test_that_test_fails_when_a_rejection_draws_from_the_target_itself(speller, monkeypatch):
    def without_residual(self, logits, proposal, drawn_from):
        target = self._sampling.distribution(logits)
        return proposal if self._uniform() * drawn_from[proposal] < target[proposal] else self._draw(target)

    monkeypatch.setattr(Sampler, "verify", without_residual)
    assert misfit(speller, "dflash", FEW) > 4
    assert misfit(speller, "dfly", Sampling(3.0), LETTERS, mask_drafter=True) > 4


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_the_walk_predicts_real_decoding(kind, temperature):
    drafter = tiny.golden_drafter(kind)
    options = DecodeOptions(40, Sampling(temperature), 64)
    requests = [Request(prompt, seed) for prompt in tiny.prompts() for seed in range(1 + 24 * temperature)]
    expected = []
    for request, generation in zip(requests, tiny.decoder().decode(requests, options), strict=True):
        ids = np.array(request.input_ids + generation.output_ids)
        states = tiny.target().capture(ids, drafter.config.taps)
        answer = Answer(*tiny.whole_crops(ids), len(request.input_ids), temperature > 0, *states)
        expected.append(expected_accepted_counts(drafter, tiny.vocabulary(), answer).tolist())
    real = [generation.accepted_counts for generation in tiny.decoder().decode(requests, options, drafter)]
    assert acceptance(expected).accept_length == pytest.approx(acceptance(real).accept_length, rel=0.05)
    assert temperature or expected == real


def test_the_report_tells_accepted_tokens_from_corrected_ones():
    rounds = [
        {"proposed": [1, 2], "accepted": 1},
        {"proposed": [3, 4], "accepted": 2},
        {"proposed": [5, 6], "accepted": 1},
    ]
    roles = token_roles({"output_ids": [0, 1, 9, 3, 4, 9, 5], "rounds": rounds})
    assert roles == ["target", "accepted", "corrected", "accepted", "accepted", "target", "accepted"]


def test_lanes_of_very_different_lengths_decode_as_they_do_under_one_mask(monkeypatch):
    requests = [Request(prompt * times) for times, prompt in enumerate(tiny.prompts(), 1)]
    asked = (requests, DecodeOptions(12, batch_size=3), tiny.golden_drafter("dfly"))
    together = tiny.decoder().decode(*asked)
    monkeypatch.setattr("pipeline.attention.cache.MOST_PADDING", 0)
    assert tiny.decoder().decode(*asked) == together
