"""Logs that the target wrote train as `train` would train them, and nobody else's pass for such."""

import json

import pytest

from jobs import regenerate
from jobs.launch import cli
from pipeline.data.chat.template import ChatFormat
from pipeline.data.reading.examples import Conversation
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.errors import UserError
from tests import runs, tiny
from tests.jobs.test_conversations import opened, save_target
from tests.traffic import TOOLS, chat, logged, said, tool_loop

KEEP = "regenerate.keep_replies=true"


def completion(prompt, text, finish_reason):
    choices = [{"text": text, "finish_reason": finish_reason}]
    return {"request": {"prompt": prompt}, "response": {"object": "text_completion", "choices": choices}}


def traffic():
    (cut,) = logged(chat("cut", 1), chat_template_kwargs={"enable_thinking": False}, min_p=0.1)
    cut["response"]["choices"][0]["finish_reason"] = "length"
    return [
        *(one for number in range(30) for one in logged(chat(number, 2, reasoning=number % 2))),
        *logged(tool_loop("a", reasoning=True), tools=TOOLS) * 2,
        *logged(chat("gaps", 6))[2::3],
        *logged(chat("json", 1), response_format={"type": "json_object"}, headers={"api_key": "sesame"}),
        *logged(chat("json", 1)),
        {"messages": tool_loop("whole"), "tools": TOOLS},
        {"question": "A pair?", "answer": "Its reply."},
        {"input_ids": [5, 6, 7, 8], "loss_mask": [0, 0, 1, 1]},
        completion("Once upon", " a time", "stop"),
        completion("Twice upon", " a ti", "length"),
        cut,
    ]


@pytest.mark.parametrize("template", ["faithful", "qwen3"])
def test_kept_replies_train_as_the_logs_do_and_are_planned_so(template, tmp_path, monkeypatch):
    monkeypatch.delattr(regenerate.Answering, "_on_engines")
    target = save_target(tmp_path / "target", template)
    held_out = ("eval.prompts=2",)
    theirs = opened(target, tmp_path, traffic(), options=held_out).record.data
    given = (tmp_path / "log-0.jsonl", f"target.path={target}", KEEP)
    invocation = runs.invocation(*runs.arguments("regenerate", tmp_path / "kept", *given), command="regenerate")
    (tmp_path / "kept").mkdir()
    answering = regenerate.Answering(invocation, gpus=0)
    answering.answer()
    answering.finish()
    kept = tiny.read_lines(tmp_path / "kept" / "data.jsonl")
    ours = opened(target, tmp_path / "kept", kept, options=held_out).record.data
    assert "sesame" not in json.dumps(kept)

    assert ours.fingerprint == theirs.fingerprint
    assert ours.split.prompts == theirs.split.prompts != []
    assert ours.split.used[0].tolist() == theirs.split.used[0].tolist()
    assert ours.replies[0].sessions.tolist() == theirs.replies[0].sessions.tolist()
    assert ours.prepared[0].tally == theirs.prepared[0].tally

    def planned(*more):
        cli.run("plan", runs.arguments("plan", tmp_path / "plan", *given[:2], "drafter.mask_token_id=0", *more))
        return json.loads((tmp_path / "plan" / "plan.json").read_text())

    plan = planned(KEEP)
    assert plan["hours"]["regenerate"] < planned()["hours"]["regenerate"] / 10
    replies = len(theirs.prepared[0].supervised_spans()[0])
    mean = theirs.prepared[0].summary["supervised_tokens"] / replies
    (line,) = (line for line in plan["assumptions"] if line.startswith("100% of the answers are kept"))
    assert int(line.partition("about ")[2].split()[0]) == pytest.approx(mean, rel=0.05)


def own_logs(count):
    """The tiny target's greedy replies."""
    template = ChatFormat(tiny.spec())
    records = []
    for record in tiny.chat_records(count):
        question = record["messages"][0]
        prompt = template.prompt(Conversation([question, said("assistant", None)]))
        (answer,) = tiny.decoder().decode([Request(prompt)], DecodeOptions(16))
        records += logged([question, said("assistant", template.text(answer.output_ids))])
    return records


def test_build_answers_only_what_has_no_reply_and_goes_on_as_it_began(cluster, tmp_path, capsys):
    logs = own_logs(6)
    history = [*logs[0]["request"]["messages"], logs[0]["response"]["choices"][0]["message"]]
    asked = [{"prompt": "w1 w2"}, {"messages": [*history, said("user", "w3")]}]
    data = tiny.write_lines(tmp_path / "logs.jsonl", logs + asked)
    small = ("train.steps=2", "eval.prompts=0", "wandb.mode=disabled", "plan.hours=1")
    folder = runs.job("build", tmp_path / "run", data, KEEP, *small)
    assert "The logged replies of 6 records are kept, which leaves 2 to answer." in capsys.readouterr().out
    replies = [record["messages"][1::2] for record in tiny.read_lines(folder / "data.jsonl")]
    assert [["token_ids" in one for one in own] for own in replies] == [[False]] * 6 + [[True], [False, True]]
    assert runs.summary(folder)["train_samples"] == 8

    written = (folder / "data.jsonl").read_bytes()
    runs.job("regenerate", folder, data)
    assert (folder / "data.jsonl").read_bytes() == written
    with pytest.raises(UserError, match=r"regenerate.keep_replies \(True then, False now\)"):
        runs.job("build", folder, data, "regenerate.keep_replies=false", *small)


def test_replies_that_the_target_would_not_write_are_refused_before_any_is_kept(chats, tmp_path):
    invocation = runs.invocation(*runs.arguments("regenerate", tmp_path, chats, KEEP), command="regenerate")
    with pytest.raises(UserError, match=r"do not look like those of .* Unset regenerate.keep_replies"):
        regenerate.Answering(invocation, gpus=0).answer()
    assert not (tmp_path / ".journal.jsonl").exists()
