"""Real llama.cpp accepts with our files what our decoder does, and a build ends with a timing of its server.

A `llama-server` on the PATH is used if there is one, and else the script beside this file.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import gguf
import pytest
import torch

from actors.engines.llamacpp.server import LlamaCppServer
from actors.engines.protocol import EngineSetup
from actors.engines.registry import GGUF_SERVER, serving_budget
from actors.engines.trials import Trial, run_trial
from actors.runtime.hardware import Hardware
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.drafters.registry import build_drafter
from pipeline.errors import UserError
from pipeline.files import file_digest
from pipeline.losses.terms import Objective
from pipeline.serving.figures import Arm
from pipeline.serving.folder import write_drafter
from pipeline.serving.gguf.drafter import write_gguf_drafter
from pipeline.serving.gguf.target import open_gguf_target, write_target
from pipeline.serving.pair import Pair
from pipeline.target.model import TargetModel
from pipeline.target.vocabulary import load_vocabulary
from tests import runs, tiny
from tests.llamacpp.server import CACHE_TYPES
from tests.llamacpp.targets import LINEAR, MIXED, YARN, save_target
from tests.overfit import overfit

pytestmark = pytest.mark.llamacpp
TOKENS = 40
PROMPTS = [[504, 1296, 314, 253], [57, 457, 702, 288, 1003, 28, 284]]
EXACT = {"flash_attn": "off", **{name.replace("-", "_"): "f32" for name in CACHE_TYPES}}


@pytest.fixture(scope="module", autouse=True)
def program(tmp_path_factory):
    script = tmp_path_factory.mktemp("bin") / "llama-server"
    words = shlex.join([sys.executable, str(tiny.ROOT / "tests/llamacpp/server.py")])
    script.write_text(f'#!/bin/sh\nexec {words} "$@"\n')
    script.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{script.parent}")
        yield


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llamacpp")
    converted = open_gguf_target(save_target(folder / "my target"), None)
    write_target(folder / "it's exact.gguf", converted.spec, converted.tokenizer, torch.float32)
    return TargetModel(converted.spec, tiny.CPU, torch.float32), replace(converted, given=folder / "it's exact.gguf")


@pytest.mark.parametrize(
    ("kind", "options", "keeps_all", "threshold"),
    [
        ("dflash", {"sliding_window": 6}, True, 0),
        ("dflash", {"rope_parameters": LINEAR, "is_causal": True}, True, 0),
        ("dflash2", {"rope_parameters": YARN}, True, 0),
        ("dspark", {}, True, 0),
        ("dspark", MIXED, False, 0),
        ("dspark", {}, False, 0.3),
    ],
)
def test_llamacpp_accepts_what_our_decoder_does(kind, options, keeps_all, threshold, target, tmp_path, capfd):
    model, converted = target
    requests = [Request(prompt) for prompt in PROMPTS]
    decoder = Decoder(model)
    answer = decoder.decode(requests, DecodeOptions(28))[0].output_ids
    drafter = build_drafter(tiny.make_config(kind, model.spec, mask_token_id=16, **options))
    overfit(drafter, model, PROMPTS[0], answer, Objective({"ce": 1}), steps=60)
    if threshold:  # a random target gives nothing to be sure of, so the confidences are random too
        torch.manual_seed(0)
        for parameter in drafter.confidence_head.parameters():
            torch.nn.init.normal_(parameter, std=0.2)
    if not keeps_all:
        kept = torch.tensor(sorted({*answer, *range(40)}))
        drafter.keep_tokens(kept, load_vocabulary(model.spec, tiny.CPU, torch.float32))
    ours = decoder.decode(requests, DecodeOptions(TOKENS, confidence_threshold=threshold), drafter)
    expected = [one for generation in ours for one in within_the_limit(generation)]
    assert {0, 2} <= {min(accepted, 2) for accepted, _ in expected}
    assert not threshold or {0, 1, 3} <= {len(one.proposed) for generation in ours for one in generation.rounds}

    write_gguf_drafter(tmp_path / "draft.gguf", drafter, converted, torch.float32)
    flags = {"threads": 1, "parallel": 1, "log_verbosity": 5, **EXACT}  # the log then has each round
    budget = serving_budget("llamacpp", flags, dtype="float32", requests=1, ways=1, gpu=None)
    pair = replace(Pair.of_target(drafter.config, model.spec), target_gguf=str(converted.given), budget=budget)
    command = GGUF_SERVER.command(pair, Arm("drafter", 3, str(tmp_path), confidence_threshold=threshold))
    server = LlamaCppServer(command, EngineSetup(model.spec, "llamacpp"), Hardware("cpu", "float32", 1))
    try:
        server.wait_until_ready()
        trial = Trial(1, requests, [replace(requests[0], room=1)], TOKENS)
        theirs = [timing.answer for timing in run_trial(server, trial, DecodeOptions(TOKENS))]
    finally:
        server.stop()
    assert [one.output_ids for one in theirs] == [one.output_ids for one in ours]
    rounds = re.findall(r"accepted (\d+)/(\d+) draft tokens", "".join(capfd.readouterr()))
    assert [(int(accepted), int(proposed)) for accepted, proposed in rounds] == [one for one in expected if one[1]]
    counted = sum((Counter(dict(enumerate(one.accepted_counts))) for one in theirs), Counter())
    assert counted == Counter(accepted for accepted, _ in expected)


def within_the_limit(generation):
    """Yield what each round accepts and proposes. llama.cpp proposes nothing that the answer has no room for."""
    written = 1
    for one in generation.rounds:
        room = TOKENS - written - 1
        yield min(one.accepted, room), min(len(one.proposed), room)
        written += one.accepted + 1


@pytest.fixture
def prompts(tmp_path):
    return lambda name, numbers: tiny.write_lines(tmp_path / name, [{"prompt": f"Count from {n} on."} for n in numbers])


def run(*words):
    command = runs.command_line(*words)
    return subprocess.run(command, env=runs.user_environment(), cwd=tiny.ROOT, capture_output=True, text=True)


def timed_flags(measured):
    commands = [shlex.split(one["command"]) for one in measured["tried"]]
    return [dict(zip(words, [*words[1:], None], strict=True)) for words in commands]


def lookup_sizes(flags):
    looking_up = [one for one in flags if "ngram-simple" in one.get("--spec-type", "")]
    return [(one["--spec-ngram-simple-size-n"], one["--spec-ngram-simple-size-m"]) for one in looking_up]


def test_a_build_ends_with_the_files_and_their_timed_commands(target, prompts, tmp_path):
    out = tmp_path / "it's built"
    chosen = (
        *(f"target.path={target[0].spec.path}", "plan.serve_with=llamacpp", "export.draft_vocabulary=64"),
        *("train.steps=2", "drafter.proposals=3", "drafter.layers=1", "drafter.markov_rank=8", "eval.every=0"),
        *(f"eval.path={prompts('unseen.jsonl', range(20, 29))}", "decode.timed_prompts=5", "decode.rounds=2"),
        *("wandb.mode=disabled", "regenerate.max_new_tokens=16", "+target.llamacpp_options.ctx_size=256"),
    )
    done = run("build", out, prompts("prompts.jsonl", range(8)), *chosen)
    assert done.returncode == 0, done.stdout + done.stderr
    measured = runs.summary(out / "eval")
    assert [measured[key] for key in ("engine", "timed_with", "dtype", "prompts")] == ["llamacpp", "llamacpp", "F16", 9]
    assert measured["not_timed"] == [] and measured["rounds"] > 0 and measured["identical_prompts"] > 4
    flags = timed_flags(measured)
    assert [(one.get("--spec-type"), one.get("--spec-draft-n-max")) for one in flags] == [
        *(("draft-dspark", "3"), ("draft-dspark", "1"), ("ngram-simple,draft-dspark", "3")),
        *(("ngram-simple", None), ("ngram-simple", None), (None, None)),
    ]
    assert lookup_sizes(flags) == [("2", "5"), ("1", "3"), ("2", "5")]
    shared = {
        (one["--model"], one["--threads"], one["--parallel"], one["--ctx-size"], "--offline" in one) for one in flags
    }
    assert shared == {(str(out / "draft/target.gguf"), "1", "1", "256", True)}
    assert flags[0]["--model-draft"] == str(out / "draft/draft.gguf")
    assert measured["command"] in done.stdout and measured["command"] in (out / "draft/README.md").read_text()

    def exported(name, *given):
        return runs.job(
            "export", tmp_path / name, None, f"draft={out / 'draft'}", chosen[0], "export.format=gguf", *given
        )

    assert measured["deploy_reason"] in (exported("same") / "README.md").read_text()
    assert "It was timed" not in (exported("exact", f'target.gguf="{target[1].given}"') / "README.md").read_text()
    with pytest.raises(UserError, match="the flags that the drafter's run had"):
        exported("flagged", chosen[1], "+target.llamacpp_options.ctx_size=512")


def eval_of_new_drafter(spec, folder):
    write_drafter(folder, build_drafter(tiny.make_config("dspark", spec, mask_token_id=16)), torch.float32)
    return f"target.path={spec.path}", f"draft={folder}", "target.engine=llamacpp"


def test_an_eval_leaves_the_files_that_an_earlier_ones_command_serves(target, prompts, tmp_path):
    data, written = prompts("prompts.jsonl", range(2)), []
    for spec in (target[0].spec, save_target(tmp_path / "another", seed=1)):
        chosen = eval_of_new_drafter(spec, tmp_path / f"draft {len(written)}")
        done = run("eval", tmp_path / "eval", data, *chosen, "decode.baseline=false", "decode.timed_prompts=0")
        assert done.returncode == 0, done.stdout + done.stderr
        written.append({(file, file_digest(file)) for file in (tmp_path / "eval").rglob("*.gguf")})
    assert written[0] < written[1] and list(map(len, written)) == [2, 4]


def test_a_lookup_that_the_user_has_sized_is_timed_once(target, prompts, tmp_path):
    chosen = eval_of_new_drafter(target[0].spec, tmp_path / "draft")
    sized = ("+target.llamacpp_options.spec_ngram_simple_size_m=7", "decode.rounds=2")
    done = run("eval", tmp_path / "eval", prompts("prompts.jsonl", range(2)), *chosen, *sized)
    assert done.returncode == 0, done.stdout + done.stderr
    measured = runs.summary(tmp_path / "eval")
    assert lookup_sizes(timed_flags(measured)) == [("2", "7")] * 2
    assert [one["arm"]["proposals"] for one in measured["tried"] if one["arm"]["kind"] == "lookup"] == [0]


def test_a_server_that_cannot_answer_ends_the_job_before_the_timing(target, prompts, tmp_path):
    chosen = eval_of_new_drafter(target[0].spec, tmp_path / "draft")
    broken = "+target.llamacpp_options.cache_type_k=q8_0"  # whose blocks are longer than this target's heads
    done = run("eval", tmp_path / "eval", prompts("prompts.jsonl", range(8)), *chosen, broken)
    assert done.returncode != 0 and "It was to serve plain decoding" in done.stderr
    assert "turns timed" not in done.stdout


def test_the_disk_must_hold_the_targets_file_too(target, prompts, tmp_path, monkeypatch):
    converted = replace(target[1], given=None)
    tensors = gguf.GGUFReader(converted.place(tmp_path / "target.gguf")).tensors
    assert converted.bytes_to_write == pytest.approx(sum(one.n_bytes for one in tensors), rel=0.001)
    assert target[1].bytes_to_write == 0

    free = SimpleNamespace(total=10**9, free=converted.bytes_to_write)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: free)
    chosen = (f"target.path={converted.spec.path}", "drafter=dflash", "drafter.layers=1", "export.format=gguf")
    with pytest.raises(UserError, match=r"needs room for .* and a target\.gguf"):
        runs.job("train", tmp_path / "run", prompts("prompts.jsonl", range(8)), *chosen)


@pytest.mark.parametrize(
    "wrong", [{"ctx_sise": 256}, {"ctx_size": "long"}, {"flash_attn": True}, {"flash_attn": False}]
)
def test_a_flag_that_the_server_does_not_take_is_refused_before_any_work(wrong):
    GGUF_SERVER.check_flags({"ctx_size": 256, "flash_attn": "off"})
    with pytest.raises(UserError, match=rf"does not take `--.*`\. Mend target\.llamacpp_options\.{next(iter(wrong))}"):
        GGUF_SERVER.check_flags(wrong)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["plan.serve_with=llamacpp", "decode.concurrency=[1,8]"], "is 256, for 8 requests at once"),
        (["export.format=gguf"], "for a job that measures in llama.cpp"),
    ],
)
def test_flags_that_would_fail_or_go_unused_are_refused_before_training(given, message, target, prompts, tmp_path):
    chosen = (f"target.path={target[0].spec.path}", "drafter=dflash", "+target.llamacpp_options.ctx_size=256")
    measured = ("eval.prompts=4", f"eval.path={prompts('unseen.jsonl', range(20, 24))}")
    with pytest.raises(UserError, match=message):
        runs.job("train", tmp_path / "run", prompts("prompts.jsonl", range(8)), *chosen, *measured, *given)
