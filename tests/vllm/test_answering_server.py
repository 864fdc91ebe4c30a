"""`build` takes its answers from a real server, behind a gateway that fails in several ways."""

import sys
from contextlib import ExitStack

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from actors.engines.process import free_port
from actors.engines.vllm.engine import SWITCHES
from actors.runtime.cluster import LOOPBACK_ONLY
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.target.model import TargetModel
from pipeline.target.spec import read_target
from tests import runs, tiny
from tests.characters import save_character_target
from tests.environments import is_ready
from tests.servers import Gateway, in_turn, listening, refusing
from tests.thinker import QUESTION, assert_thought_and_answered, make_it_think
from tests.vllm.on_cpu import ENVIRONMENT, SERVER_FLAGS

pytestmark = pytest.mark.vllm
KEY = "a-key-for-this-test-alone"
TOKENS = 56
PROMPTS = [[n, n + 7, 3, 20] for n in range(12)]


def test_a_build_survives_a_restart_a_429_and_a_cut_stream(cluster, tmp_path, monkeypatch, capsys):
    folder = save_character_target(tmp_path / "target")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder, head_dim=32))  # the least that it takes
    tiny.randomise(model, spread=0.1).save_pretrained(folder)
    target = TargetModel(read_target(str(folder)), tiny.CPU, torch.float32)
    greedy = Decoder(target).decode([Request(ids) for ids in PROMPTS], DecodeOptions(TOKENS))
    reasoning = make_it_think(target)
    data = tiny.write_lines(tmp_path / "prompts.jsonl", [*({"input_ids": ids} for ids in PROMPTS), QUESTION])
    monkeypatch.setenv("BLOCKDRAFT_API_KEY", KEY)

    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", folder, "--port", str(port), *SERVER_FLAGS]
    command += ["--served-model-name", "production", "alias"]
    variables = {**ENVIRONMENT, **LOOPBACK_ONLY, **SWITCHES, "VLLM_API_KEY": KEY}
    with ExitStack() as running, listening(Gateway(port)) as gateway:

        def restart(http=None):
            running.close()
            return running.enter_context(runs.background(command, tmp_path / "log", **variables))

        runs.wait_until(lambda: is_ready(f"http://127.0.0.1:{port}"), 600, pause=1, process=restart())
        gateway.fault = in_turn(
            None, refusing(429, retry_after="1"), "cut", *[None] * 5, lambda http: restart() and None
        )
        own = (f"target.path={folder}", f"target.url={gateway.url}", "target.engine=transformers", "train.steps=2")
        sizes = (f"decode.max_new_tokens={TOKENS}", "decode.batch_size=3", "eval.prompts=0")
        run = runs.job("build", tmp_path / "run", data, *own, *sizes)

    assert (gateway.fault.left, gateway.most_at_once) == ([], 3)
    assert (tmp_path / "log").read_text().count("Application startup complete") == 2
    *plain, digits = tiny.read_lines(run / "data.jsonl")
    assert [one["input_ids"] for one in plain] == [
        ids + one.output_ids for ids, one in zip(PROMPTS, greedy, strict=True)
    ]
    assert [one["truncated"] for one in plain] == [not one.finished for one in greedy]
    text = read_target(str(folder)).tokenizer().decode(digits["messages"][1]["token_ids"], skip_special_tokens=True)
    assert_thought_and_answered(text, reasoning)
    assert (run / ".journal.jsonl").read_text().count("\n") == 1 + len(PROMPTS) + 1
    assert (run / "draft" / "model.safetensors").exists()
    assert KEY not in "".join(capsys.readouterr())
    assert not [file for file in run.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
