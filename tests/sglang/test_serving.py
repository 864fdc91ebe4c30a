"""Real SGLang loads our exports as they are, and proposes what our decoder proposes."""

import json

import jsonschema
import pytest
import torch

from actors.engines.registry import ENGINES
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.drafters.registry import build_drafter
from pipeline.losses.terms import Objective
from pipeline.serving.folder import read_drafter, write_drafter
from pipeline.target.model import TargetModel
from pipeline.target.spec import read_target
from tests import runs, tiny
from tests.characters import SCHEMA, save_character_target
from tests.families import save_family
from tests.overfit import overfit
from tests.sglang.on_cpu import OVERRIDES
from tests.thinker import QUESTIONS, assert_thought_before_both, make_it_think

pytestmark = pytest.mark.sglang
SLIDING = [
    "drafter.layer_types=[sliding_attention,full_attention]",
    "drafter.sliding_window=6",
    "drafter.is_causal=false",
]
YARN = ["drafter.rope_parameters={rope_type:yarn,factor:4.0,original_max_position_embeddings:128}"]
TOKENS = 40
# The launch command leaves the prefix cache and the overlap scheduler on. The warm-up then makes the first prompt a
# cache hit, and SGLang verifies one more block after each request has ended.
AS_LAUNCHED = ()
IN_LOCKSTEP = ("target.options.disable_overlap_schedule=true", "target.options.disable_radix_cache=true")


def assert_same_proposals(target, draft, folder, verified_blocks, more_rows=(), engine_options=IN_LOCKSTEP):
    """Returns SGLang's generations."""
    spec = read_target(str(target))
    requests = [Request(prompt) for prompt in tiny.prompts()]
    ours = Decoder(TargetModel(spec, tiny.CPU, torch.float32)).decode(
        requests, DecodeOptions(TOKENS), read_drafter(str(draft), spec)
    )
    assert {0, 2} <= {min(one.accepted, 2) for generation in ours for one in generation.rounds}

    verified_blocks.write_text("")
    data = tiny.write_lines(
        folder / "prompts.jsonl", [*({"input_ids": prompt} for prompt in tiny.prompts()), *more_rows]
    )
    settings = (
        f"decode.max_new_tokens={TOKENS}",
        "decode.batch_size=1",
        "decode.baseline=false",
        "decode.timed_prompts=0",
    )
    options = (*OVERRIDES, *engine_options, "target.options.constrained_json_disable_any_whitespace=true")
    runs.job("eval", folder / "eval", data, f"target.path={target}", f"draft={draft}", *settings, *options)
    theirs = tiny.read_lines(folder / "eval" / "generations.jsonl")
    served = [b[1:] for b in tiny.read_lines(verified_blocks)]

    expected = [one.proposed for generation in ours for one in generation.rounds]
    if engine_options == IN_LOCKSTEP:
        assert any(served[start : start + len(expected)] == expected for start in range(5))  # after a warm-up
    else:
        remaining = iter(served)
        assert all(block in remaining for block in expected)
    for generation, row in zip(ours, theirs, strict=False):
        assert row["output_ids"] == generation.output_ids
        assert sum(row["accepted_counts"]) == len(generation.rounds)
    return theirs


@pytest.fixture(scope="module")
def own_answers(tmp_path_factory):
    """The first 24 tokens only, so that the drafter is right in some rounds and wrong in others."""
    folder = tmp_path_factory.mktemp("answers")
    answers = tiny.decoder().decode([Request(prompt) for prompt in tiny.prompts()], DecodeOptions(24))
    rows = [
        {"input_ids": prompt + answer.output_ids, "loss_mask": [0] * len(prompt) + [1] * len(answer.output_ids)}
        for prompt, answer in zip(tiny.prompts(), answers, strict=True)
    ]
    target = save_character_target(folder / "target")
    reasoning = make_it_think(TargetModel(read_target(str(target)), tiny.CPU, torch.float32))
    return target, tiny.write_lines(folder / "answers.jsonl", rows), reasoning


@pytest.mark.parametrize(
    ("kind", "options", "engine_options"),
    [
        ("dflash", SLIDING + YARN, IN_LOCKSTEP),
        *((kind, [], AS_LAUNCHED) for kind in tiny.KINDS if kind != "dflash" and kind in ENGINES["sglang"].drafters),
    ],
)
def test_a_trained_export_makes_the_same_proposals(
    kind, options, engine_options, cluster, own_answers, verified_blocks, tmp_path
):
    target, data, reasoning = own_answers
    small = [f"drafter.{name}={value}" for name, value in tiny.SMALL.get(kind, {}).items()]
    recipe = (
        "train.steps=60",
        "train.batch_size=3",
        "train.anchors=24",
        "train.row_tokens=200",
        "train.learning_rate=0.01",
    )
    runs.job(
        "train",
        tmp_path,
        data,
        f"target.path={target}",
        f"drafter={kind}",
        "drafter.layers=2",
        *recipe,
        *small,
        *options,
    )
    asking_for_json = [{"input_ids": [20, 21, 22], "json_schema": SCHEMA}]
    generations = assert_same_proposals(
        target, tmp_path / "draft", tmp_path, verified_blocks, asking_for_json + QUESTIONS, engine_options
    )
    jsonschema.validate(json.loads(generations[-3]["text"]), SCHEMA)
    assert_thought_before_both(generations, reasoning)


@pytest.mark.parametrize(("family", "kind"), [("gemma3_text", "dfly"), ("gemma3", "dflash")])
def test_both_workers_on_a_target_that_scales_its_embedding_and_caps_its_logits(
    family, kind, cluster, verified_blocks, tmp_path
):
    folder = save_family(tmp_path / "target", family, layer_types=["full_attention"] * 6)
    target = TargetModel(read_target(str(folder)), tiny.CPU, torch.float32)
    answers = Decoder(target).decode([Request(prompt) for prompt in tiny.prompts()], DecodeOptions(24))
    prompt, answer = max(zip(tiny.prompts(), answers, strict=True), key=lambda pair: len(pair[1].output_ids))
    drafter = build_drafter(tiny.make_config(kind, target.spec))
    overfit(drafter, target, prompt, answer.output_ids, Objective({"ce": 1}), steps=40)
    write_drafter(tmp_path / "draft", drafter, torch.float32)
    assert_same_proposals(folder, tmp_path / "draft", tmp_path, verified_blocks)
