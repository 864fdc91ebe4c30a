"""A user's server writes the answers. tests/vllm/test_answering_server.py has a real one."""

import base64
import json
import signal
import socket
import time

import pytest
import torch

from actors.engines import retrying
from jobs.inputs import server as meeting
from pipeline.decoding.requests import DecodeOptions, Request, Thinking
from pipeline.errors import UserError
from pipeline.target import likeness
from pipeline.target.model import TargetModel
from pipeline.target.spec import read_target
from tests import runs, tiny
from tests.characters import save_character_target
from tests.servers import Gateway, TinyServer, in_turn, is_an_answer, listening, refusing
from tests.thinker import QUESTION, assert_thought_and_answered, make_it_think

PROMPTS = [{"input_ids": [44, n, n + 7, 3, 46, 45]} for n in range(8)]
KEY = "k3y-of-the-server"


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(retrying, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(likeness, "ANSWER_TOKENS", 12)
    monkeypatch.setattr(likeness, "ENOUGH_TOKENS", 24)


@pytest.fixture
def server():
    with listening(TinyServer({"mine": tiny.target()})) as server:
        yield server


@pytest.fixture
def gateway(server):
    with listening(Gateway(server.port)) as gateway:
        yield gateway


@pytest.fixture
def regenerate(gateway, tmp_path):
    def run(*more, rows=PROMPTS, url=gateway.url, folder="run"):
        data = tiny.write_lines(tmp_path / "prompts.jsonl", rows)
        return tiny.read_lines(
            runs.job("regenerate", tmp_path / folder, data, f"target.url={url}", *more) / "data.jsonl"
        )

    return run


def loaded(folder):
    return TargetModel(read_target(str(folder)), tiny.CPU, torch.float32)


def tuned(spread):
    target = loaded(tiny.TARGET)
    tiny.randomise(target.decoder, spread=spread)
    return target


def assert_greedy(records, rows=PROMPTS):
    plain = tiny.decoder().decode([Request(row["input_ids"]) for row in rows], DecodeOptions(16))
    assert [one["input_ids"] for one in records] == [
        row["input_ids"] + answer.output_ids for row, answer in zip(rows, plain, strict=True)
    ]


def saved(folder):
    return (folder / ".journal.jsonl").read_text().splitlines()[1:]


def test_turns_and_grammars_are_those_of_our_engine_which_can_finish_the_job(cluster, regenerate, tmp_path):
    talk = [{"role": role, "content": f"w{n}"} for n, role in enumerate(["user", "assistant", "user", "assistant"])]
    rows = [{"messages": talk}, {"prompt": "w9", "regex": "w1w2"}, PROMPTS[0], PROMPTS[0], PROMPTS[1]]
    sampling = ("decode.temperature=1", "decode.top_k=1")  # which is greedy, if top_k arrives
    assert len(regenerate(*sampling, "data.limit=4", rows=rows)) == 4
    finished = regenerate(*sampling, rows=rows, url="null")
    assert finished == regenerate(*sampling, rows=rows, url="null", folder="ours")
    assert len(saved(tmp_path / "run")) == 5


def test_nothing_is_lost_or_doubled_by_faults_that_pass(regenerate, gateway, tmp_path, capsys):
    times = []
    faults = in_turn(refusing(429, retry_after="0.5"), refusing(503), "cut", lambda http: "done")
    gateway.fault = lambda http, body: (
        times.append((time.monotonic(), is_an_answer(body) and body["prompt"])) or faults(http, body)
    )
    nowhere = ("cluster.address=127.0.0.1:1", "cluster.device=cuda", "target.engine=vllm")  # none of which it needs
    assert_greedy(regenerate("decode.batch_size=3", *nowhere, url=f"{gateway.url}/v1/"))
    assert (faults.left, len(saved(tmp_path / "run")), gateway.most_at_once) == ([], len(PROMPTS), 3)
    refused = next(prompt for _, prompt in times if prompt)
    first, again, *_ = (when for when, prompt in times if prompt == refused)
    assert again - first >= 0.5
    assert "Waiting for the server at target.url (HTTP " in capsys.readouterr().err


def test_a_stream_that_stalls_is_asked_for_again(regenerate, gateway, monkeypatch):
    monkeypatch.setattr(retrying, "SILENT_SHARE", 0.01)
    gateway.fault = in_turn("stall")
    assert_greedy(regenerate("cluster.timeout=100", rows=PROMPTS[:1]), PROMPTS[:1])
    assert gateway.fault.left == []


def test_it_gives_up_on_a_server_that_is_not_there_or_cuts_every_answer(regenerate, gateway, monkeypatch):
    monkeypatch.setattr(meeting, "FIRST_CONTACT_SECONDS", 0.1)
    with socket.socket() as closed, pytest.raises(UserError, match=r"no progress for 0\.1 seconds.*Check the URL"):
        closed.bind(("127.0.0.1", 0))
        regenerate(url=f"http://127.0.0.1:{closed.getsockname()[1]}")
    gateway.fault = lambda http, body: "cut" if is_an_answer(body) else None
    with pytest.raises(UserError, match="no progress for 2 seconds"):
        regenerate("cluster.timeout=2", rows=PROMPTS[:1])


def test_another_model_is_refused_before_any_answer(regenerate, server, gateway, model, tmp_path):
    for models, cause in [
        ({"tuned": tuned(0.1)}, "tuned at target.url is another model"),
        ({"letters": loaded(save_character_target(tmp_path / "letters"))}, "has another tokenizer"),
        ({}, "lists no model"),
        ({f"m{n}": tiny.target() for n in range(9)}, r"Set target\.served_name .* m0, m1"),
    ]:
        server.models = models
        with pytest.raises(UserError, match=cause):
            regenerate()
    gateway.fault = lambda http, body: body.pop("return_token_ids", None) and None
    with pytest.raises(UserError, match="gives no token ids"):
        regenerate("target.served_name=m3")
    with pytest.raises(UserError, match=r"HTTP 404: Not Found.*/v1/models"):
        regenerate(url=f"{gateway.url}/v1/chat")
    assert not (tmp_path / "run" / ".journal.jsonl").exists()


def test_the_target_is_found_among_several_and_a_rounded_copy_will_do(regenerate, server, capsys):
    rounded = loaded(tiny.TARGET)
    for weight in rounded.decoder.parameters():
        step = weight.abs().max() / 127
        weight.data = (weight / step).round() * step
    server.models = {"a": tuned(0.1), "b": rounded, "c": tuned(0.05)}
    assert len(regenerate(rows=PROMPTS[:2])) == 2
    assert "The server answers as b," in capsys.readouterr().out


def test_a_server_that_comes_back_as_another_model_adds_no_answer(regenerate, server, gateway, tmp_path):
    other = tuned(0.1)
    gateway.fault = in_turn(None, None, lambda http: server.models.update(mine=other) or refusing(502)(http))
    with pytest.raises(UserError, match=r"The server has changed.*another model"):
        regenerate("decode.batch_size=1")
    assert len(saved(tmp_path / "run")) == 2

    server.models = {"mine": tiny.target()}
    gateway.fault = in_turn(lambda http: setattr(server, "models", {"renamed": tiny.target()}) or refusing(502)(http))
    assert_greedy(regenerate("decode.batch_size=1"))


def test_a_record_that_is_too_long_for_the_server_is_counted(regenerate, server, gateway, capsys):
    rows = [*PROMPTS[:2], {"input_ids": [1] * 70}]
    server.longest = 64
    assert_greedy(regenerate("data.max_skipped=0.5", rows=rows), PROMPTS[:2])
    assert "1 skipped, where the record has a prompt that leaves no room" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"takes 64 tokens in a request\. Lower data\.max_length"):
        regenerate("data.max_length=100", rows=rows)

    server.longest = None  # as behind many gateways
    gateway.fault = in_turn(refusing(400, "at most 64 tokens"))
    with pytest.raises(UserError, match=r"prompt of 70 tokens.*HTTP 400: at most 64 tokens.*set data\.max_length"):
        regenerate(rows=rows)


def test_a_grammar_holds_after_thinking_whether_or_not_the_server_waits(regenerate, server, gateway, tmp_path):
    folder = save_character_target(tmp_path / "thinker")
    target = server.models["mine"] = loaded(folder)
    reasoning = make_it_think(target)
    server.models["mine"] = target = loaded(folder)
    server.thinking = Thinking("", reasoning[-1])
    own = (f"target.path={folder}", "decode.max_new_tokens=40")
    (record,) = regenerate(*own, rows=[QUESTION])
    text = target.spec.tokenizer().decode(record["messages"][1]["token_ids"], skip_special_tokens=True)
    assert_thought_and_answered(text, reasoning)

    gateway.fault = lambda http, body: body.pop("structured_outputs", None) and None
    with pytest.raises(UserError, match="breaks its grammar"):
        regenerate(*own, rows=[QUESTION], folder="dropped")


def test_only_its_own_key_is_sent_and_none_is_shown(regenerate, gateway, monkeypatch, tmp_path, capsys):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "meant-for-openai")
    gateway.fault = lambda http, body: refusing(401, f"{'x' * 680} {http.headers['authorization']} is wrong")(http)
    with pytest.raises(UserError, match=r"HTTP 401.*Set BLOCKDRAFT_API_KEY"):
        regenerate()
    monkeypatch.setenv("BLOCKDRAFT_API_KEY", f"{KEY}\n")
    with pytest.raises(UserError, match=r"Bearer \*\*\*|x \*\*\*") as refused:
        regenerate()
    assert KEY[:6] not in str(refused.value)
    assert gateway.headers[-1]["Authorization"] == f"Bearer {KEY}"
    assert "meant-for-openai" not in json.dumps(gateway.headers)

    for url in ("me:hunter22@host:8000", "http://me:12/hunter22@host", "ftp://host"):
        with pytest.raises(UserError, match=r"^target\.url should be like") as refused:
            runs.settings(f"target.url='{url}'", command="regenerate")
        assert "hunter22" not in str(refused.value)


def test_a_build_keeps_no_password_and_goes_on_without_its_server(cluster, server, gateway, tmp_path, capsys):
    server.longest = 24
    prompts = tiny.write_lines(tmp_path / "prompts.jsonl", PROMPTS)
    url = gateway.url.replace("//", "//me:hunter22@")
    run = runs.job("build", tmp_path / "run", prompts, f"target.url={url}", "train.steps=1", "eval.prompts=0")
    login = base64.b64encode(b"me:hunter22")
    assert gateway.headers[-1]["Authorization"] == f"Basic {login.decode()}"
    written = b"".join(file.read_bytes() for file in run.rglob("*") if file.is_file())
    written += "".join(capsys.readouterr()).encode()
    assert b"hunter22" not in written and login not in written
    assert "127.0.0.1" not in (run / "draft" / "README.md").read_text()

    asked = len(gateway.headers)
    runs.job("build", run, prompts, "train.steps=1", "eval.prompts=0")
    assert len(gateway.headers) == asked
    for command in ("train", "eval", "export"):
        from_recipe = runs.invocation("--config-dir", str(run), "--config-name", "recipe", command=command)
        assert (from_recipe.settings.target.url, from_recipe.warnings) == (None, [])
        assert f"{command} does not use target.url" in runs.invocation(f"target.url={url}", command=command).warnings[0]


@pytest.mark.system
def test_a_signal_stops_it_while_it_waits_and_keeps_the_answers(gateway, tmp_path, monkeypatch):
    monkeypatch.undo()  # as the job's own process has the checks' full lengths
    gateway.fault = in_turn(None, None, "stall", refusing(429, retry_after="600"))
    prompts = tiny.write_lines(tmp_path / "prompts.jsonl", PROMPTS[:4])
    command = runs.command_line(
        "regenerate", tmp_path / "run", prompts, f"target.url={gateway.url}", "decode.max_new_tokens=50"
    )
    with runs.background(command, tmp_path / "log") as job:
        journal = tmp_path / "run" / ".journal.jsonl"
        runs.wait_until(lambda: journal.exists() and len(saved(journal.parent)) == 2, pause=0.1, process=job)
        job.send_signal(signal.SIGTERM)
        assert job.wait(60) == 130
    output = job.log.read_text()
    assert output.endswith("Stopped.\n") and "Traceback" not in output and "Task" not in output
