"""The launch command on a drafter's card starts a real server, without the trainer's packages."""

import re
import shlex

import pytest
import torch
from huggingface_hub import constants

from actors.engines.process import free_port
from actors.runtime.cluster import LOOPBACK_ONLY
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.drafters.registry import build_drafter
from pipeline.losses.terms import Objective
from pipeline.serving.folder import write_drafter
from pipeline.target.spec import read_target
from tests import runs, tiny
from tests.environments import for_serving, is_ready
from tests.overfit import overfit
from tests.sglang.on_cpu import ENVIRONMENT, SERVER_FLAGS

pytestmark = pytest.mark.sglang
NAME = "someone/tiny"
MESSAGES = [{"role": "user", "content": "w1 w8 w3"}]
TOKENS = 24


@pytest.mark.usefixtures("spawned_engines")
def test_the_cards_command_serves_the_commit_that_was_trained_for_with_proposals_accepted(hub, model, tmp_path):
    import openai

    hub.publish(NAME, model)
    tokenizer = read_target(NAME).tokenizer()
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    (plain,) = tiny.decoder().decode([Request(prompt)], DecodeOptions(TOKENS))
    assert len(plain.output_ids) == TOKENS
    drafter = build_drafter(tiny.make_config("dfly"))
    overfit(drafter, tiny.target(), prompt, plain.output_ids, Objective({"ce": 1}), steps=60)
    write_drafter(tmp_path / "trained", drafter, torch.float32)
    export = runs.job("export", tmp_path / "export", None, f"draft={tmp_path / 'trained'}", f"target.path={NAME}")
    card = (export / "README.md").read_text()
    (command,) = re.findall(r".*sglang\.launch_server.*", card)
    environment = for_serving(tmp_path, card, "SGLang")
    hub.publish(NAME, tiny.retrained(model))
    snapshot = read_target(NAME).folder()
    (snapshot.parents[1] / "refs" / "main").write_text(snapshot.name)

    port = free_port()
    address = f"http://127.0.0.1:{port}"
    log = tmp_path / "log"
    with runs.background(
        [
            "env",
            "-C",
            tmp_path,
            "sh",
            "-c",
            f"{command} {shlex.join(SERVER_FLAGS)} --port {port} --decode-log-interval 1",
        ],
        log,
        PATH=environment.variables["PATH"],
        HF_HUB_CACHE=constants.HF_HUB_CACHE,
        HF_HUB_OFFLINE="1",
        **ENVIRONMENT,
        **LOOPBACK_ONLY,
    ) as server:
        runs.wait_until(lambda: is_ready(address), 600, pause=1, process=server)
        client = openai.OpenAI(base_url=f"{address}/v1", api_key="none")
        start = len(log.read_text())
        reply = client.chat.completions.create(model=NAME, messages=MESSAGES, temperature=0, max_tokens=TOKENS)
    assert reply.choices[0].message.content.strip() == tokenizer.decode(plain.output_ids, skip_special_tokens=True)
    lengths = [float(length) for length in re.findall(r"accept len: ([\d.]+)", log.read_text()[start:])]
    assert lengths.count(drafter.config.proposals + 1) >= 4, lengths
