"""The card's own commands convert our exports, and real llama.cpp accepts in every round what our decoder does."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from jobs.config.schema import DEMO_TARGET
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.drafters.registry import build_drafter
from pipeline.hub import find_model
from pipeline.losses.terms import Objective
from pipeline.serving.folder import read_drafter, write_drafter
from pipeline.target.model import TargetModel
from pipeline.target.spec import read_target
from tests import runs, tiny
from tests.overfit import overfit

pytestmark = pytest.mark.llamacpp
SOURCE = Path(sys.prefix) / "llama.cpp"  # `make test-llamacpp` unpacks it there
TOKENS = 40
PROMPTS = [[504, 1296, 314, 253], [57, 457, 702, 288, 1003, 28, 284]]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
LINEAR = {"rope_type": "linear", "factor": 4.0}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """A tiny random Llama with a real tokenizer, as the converter takes only those that it knows."""
    folder = tmp_path_factory.mktemp("llamacpp") / "my target"
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig(vocab_size=49152, num_hidden_layers=6, eos_token_id=2, max_position_embeddings=512, **sizes)
    torch.manual_seed(0)
    tiny.randomise(AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    real = find_model(DEMO_TARGET, "the tokenizer")
    for name in real.matching("tokenizer*.json"):
        shutil.copyfile(real.fetch([name]) / name, folder / name)
    return TargetModel(read_target(str(folder)), tiny.CPU, torch.float32)


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    tiny.write_lines(folder / "prompts.jsonl", [{"input_ids": prompt} for prompt in PROMPTS])
    return folder


def follow_the_card(card, workplace):
    """Convert, in fp32 and the target only once, and return the server's flags."""
    block = re.search(r"llama\.cpp:\n\n((?:    .+\n)+)", card.read_text())[1]
    *conversions, (program, *flags) = map(shlex.split, block.splitlines())
    for _, script, *arguments in conversions:
        if not (arguments[-1] == "target.gguf" and (workplace / "target.gguf").exists()):
            subprocess.run([sys.executable, SOURCE / script, *arguments, "--outtype", "f32"], cwd=workplace, check=True)
    assert program == "llama-server"
    return flags


@pytest.mark.parametrize(
    ("kind", "options", "kept"),
    [
        ("dflash", {"sliding_window": 6}, None),
        ("dflash", {"rope_parameters": LINEAR, "is_causal": True}, None),
        ("dflash2", {"rope_parameters": YARN}, None),
        ("dspark", {}, None),
        (
            "dspark",
            {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6, "is_causal": False},
            64,
        ),
    ],
)
def test_llamacpp_accepts_what_our_decoder_does(kind, options, kept, target, workplace, tmp_path):
    requests = [Request(prompt) for prompt in PROMPTS]
    decoder = Decoder(target)
    answer = decoder.decode(requests, DecodeOptions(28))[0].output_ids
    drafter = build_drafter(tiny.make_config(kind, target.spec, mask_token_id=16, **options))
    overfit(drafter, target, PROMPTS[0], answer, Objective({"ce": 1}), steps=60)
    write_drafter(tmp_path / "trained", drafter, torch.float32)
    record = {"input_ids": PROMPTS[0] + answer, "loss_mask": np.repeat([0, 1], [len(PROMPTS[0]), len(answer)]).tolist()}
    data = tiny.write_lines(tmp_path / "answers.jsonl", [record])
    chosen = (
        f"draft={tmp_path / 'trained'}",
        f"target.path={target.spec.path}",
        f"export.draft_vocabulary={kept or 'null'}",
    )
    folder = runs.job("export", tmp_path / "it's a draft", data, *chosen)
    ours = decoder.decode(requests, DecodeOptions(TOKENS), read_drafter(str(folder), target.spec))
    assert {0, 2} <= {min(one.accepted, 2) for generation in ours for one in generation.rounds}

    flags = follow_the_card(folder / "README.md", workplace)
    server = [
        sys.executable,
        tiny.ROOT / "tests/llamacpp/server.py",
        "prompts.jsonl",
        str(TOKENS),
        "exact",
        "--",
        *flags,
    ]
    done = subprocess.run(server, cwd=workplace, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    results = [json.loads(text) for text in re.findall(r"RESULT (.+)", done.stdout)]
    assert [result["tokens"] for result in results] == [generation.output_ids for generation in ours]
    # Near the length limit, llama.cpp drafts shorter blocks.
    theirs = [int(accepted) for accepted in re.findall(r"accepted (\d+)/3 draft tokens", done.stderr + done.stdout)]
    assert theirs == [accepted for generation in ours for accepted in whole_rounds(generation)]


def whole_rounds(generation):
    written = 1
    for one in generation.rounds:
        if TOKENS - written > len(one.proposed):
            yield one.accepted
        written += one.accepted + 1
