"""Each reply trains once, after the prompt that it was served with, and a conversation is held out whole."""

import json
import random
import re
from collections import Counter
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from jobs import regenerate
from pipeline.data.chat.answering import content_key, without_replies
from pipeline.data.journal import line_for
from pipeline.data.reading.columns import Columns
from pipeline.data.reading.recognising import recognise
from pipeline.data.reading.records import Record
from pipeline.data.sampling.split import prompts_in
from pipeline.target.spec import read_target
from tests import runs, tiny
from tests.templates import save_text_target
from tests.traffic import CLIENTS, TOOLS, chat, logged, said, tool_loop, with_examples, with_old_results_cut


def save_target(folder, template):
    config = AutoConfig.from_pretrained(save_text_target(folder, template), max_position_embeddings=8192)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["faithful", "qwen3"])
def target(request, tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("target"), request.param)


@pytest.fixture(scope="module")
def faithful(tmp_path_factory):
    return save_target(tmp_path_factory.mktemp("target"), "faithful")


def opened(target, folder, *sources, options=()):
    paths = [str(tiny.write_lines(folder / f"log-{number}.jsonl", rows)) for number, rows in enumerate(sources)]
    given = (f"target.path={target}", "drafter.mask_token_id=0", *options)
    return runs.opened_run(*runs.arguments("train", folder / "run", f"[{','.join(paths)}]", *given))


def trained(run):
    """Each supervised reply's prompt and text."""
    decode = run.reader.chat.tokenizer.decode
    found = []
    for part in run.sampler._parts:
        for ids, supervised in map(part.samples.__getitem__, sorted(set(part.replies.samples))):
            for prompt in prompts_in(ids, supervised):
                length = [*supervised[len(prompt) :], False].index(False)
                found.append((decode(prompt), decode(ids[len(prompt) :][:length])))
    return found


def served_prompts(target, records):
    def prompt(messages, tools=None):
        messages = json.loads(json.dumps(messages))
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        return tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False)

    tokenizer = read_target(str(target)).tokenizer()
    return sorted(prompt(**record["request"]) for record in records)


@pytest.mark.parametrize("client", CLIENTS)
def test_each_logged_reply_trains_once_after_its_own_prompt_in_any_order_and_across_files(client, target, tmp_path):
    records = [one for name in "abc" for one in logged(chat(name, 5, reasoning=True), CLIENTS[client])]
    random.Random(0).shuffle(records)
    replies = trained(opened(target, tmp_path, records[:7], records[7:]))
    assert sorted(prompt for prompt, _ in replies) == served_prompts(target, records)
    assert all("Hm." in text for _, text in replies)


@pytest.mark.parametrize(
    "client",
    [
        *(CLIENTS["repeats"], CLIENTS["time"], with_old_results_cut),
        lambda history: history[:1] + history[1:][-2:] if history[-1]["role"] == "tool" else history[-1:],
        lambda history: [*history, said("user", "A reminder.")],
    ],
)
def test_each_call_of_a_tool_loop_trains_once(client, target, tmp_path):
    records = logged(tool_loop("a", reasoning=True) + tool_loop("b"), client, tools=TOOLS)
    assert sorted(prompt for prompt, _ in trained(opened(target, tmp_path, records))) == served_prompts(target, records)


def test_retries_branches_and_replies_whose_requests_were_not_logged(faithful, tmp_path):
    whole = chat("a")
    retry = [*whole[:3], said("assistant", "Another try.")]
    records = [
        *logged(whole) * 2,
        *logged(retry + chat("branch", 1))[1:],
        *logged(chat("gaps", 6))[2::3],
        *logged(chat("late", 6), lambda history: history[-7:])[2:],
        *({"messages": chat("tree", 1) + chat(leaf, 2)} for leaf in "xy"),
    ]
    texts = Counter(
        re.search(r"Reply \S+|Another", text)[0] for _, text in trained(opened(faithful, tmp_path, records))
    )
    assert (len(texts), set(texts.values())) == (4 + 2 + 6 + 6 + 5, {1})


def test_equal_words_in_other_conversations_are_not_taken_for_history(faithful, tmp_path):
    stock = chat("stock", 1)[1]
    records = [[said("user", f"Is {n} odd?"), stock] * (1 + n % 3) for n in range(6)]
    records += [[said("user", "One?"), said("assistant", "Yes.")]]
    records += [[said("user", "Two?"), said("assistant", "Yes."), *chat("b", 1)]]
    assert len(trained(opened(faithful, tmp_path, records))) == 12 + 3


def test_short_replies_are_joined_by_what_surrounds_them(faithful, tmp_path):
    talks = [[said(role, f"{name}{n}") for n, role in enumerate(["user", "assistant"] * 6)] for name in "ab"]
    for client in ("repeats", "time", "window"):
        records = [one for talk in talks for one in logged(talk, CLIENTS[client])]
        assert len(trained(opened(faithful, tmp_path, records))) == 12


def test_the_same_words_after_other_reasoning_are_another_reply(faithful, tmp_path):
    question, reply = chat("a", 1)
    rollouts = [[question, {**reply, "reasoning_content": thought}, *chat(thought, 1)] for thought in "xy"]
    served = [question, {**reply, "reasoning_content": "x"}]
    assert len(trained(opened(faithful, tmp_path, [*rollouts, served]))) == 4


def test_every_turn_of_a_long_log_is_trained(faithful, tmp_path):
    replies = trained(opened(faithful, tmp_path, logged(chat("long", 30))))
    assert (len(replies), max(len(prompt) for prompt, _ in replies) > 4000) == (30, True)


@pytest.mark.parametrize("form", ["log", "chat", "window", "tokens"])
def test_a_conversation_is_one_session_where_its_tokens_go_on_from_one_another(form, target, tmp_path, request):
    talks = [chat(name, 5, reasoning=form == "chat") for name in "ab"]
    records = [one for talk in talks for one in logged(talk, CLIENTS["window" if form == "window" else "repeats"])]
    random.Random(0).shuffle(records)
    data = opened(target, tmp_path, talks if form == "chat" else records).record.data
    if form == "tokens":
        samples = map(data.prepared[0].__getitem__, range(10))
        tokens = [{"input_ids": ids.tolist(), "loss_mask": mask.astype(int).tolist()} for ids, mask in samples]
        data = opened(target, tmp_path, tokens).record.data
    (replies,), (prepared,) = data.replies, data.prepared
    assert len(replies) == 10
    for sample, stop, session in zip(replies.samples, replies.stops, replies.sessions, strict=True):
        assert prepared[sample][0][:stop].tolist() == prepared[session][0][:stop].tolist()
    is_rewritten = request.node.callspec.params["target"] == "qwen3" or form == "tokens"
    count = len(set(replies.sessions))
    assert count == 10 if is_rewritten else 2 < count < 10 if form == "window" else count == 2
    assert len(replace(data, by_reply=False).replies[0]) == len(prepared)


def names_in(texts):
    return {name for text in texts for name in re.findall(r"Question (\d+)\.", text)}


@pytest.mark.parametrize("client", [*CLIENTS, "examples", "greeting"])
def test_a_conversation_is_held_out_whole_and_measured_at_every_depth(client, faithful, tmp_path):
    greeting = [said("user", "Hi"), said("assistant", "Hello.")] if client == "greeting" else []
    write = with_examples if client == "examples" else CLIENTS.get(client, CLIENTS["repeats"])
    records = [one for name in range(44) for one in logged(greeting + chat(name), write)]
    options = ["eval.prompts=4", f"data.last_turn_only={client == 'time'}"]
    run = opened(faithful, tmp_path, records[::2], records[1::2], options=options)
    measured = [run.reader.chat.tokenizer.decode(request.input_ids) for request in run.prompts.requests]
    depths = sorted(re.findall(r"Question \d+\.(\d)", prompt)[-1] for prompt in measured)
    assert depths == list("0123") or client in ("window", "pins", "summary")  # whose later prompts are all as long
    assert names_in(measured) == set(map(str, range(44))) - names_in(prompt for prompt, _ in trained(run))
    assert (len(names_in(measured)), run.prompts.trained_on) == (2, 0)


@pytest.mark.parametrize("first_reply", ["Yes.", None])
def test_chats_that_ask_the_same_of_their_own_documents_are_held_out_whole(first_reply, faithful, tmp_path):
    def about(name):
        _, reply, *rest = chat(name)
        opening = [said("system", f"Question {name}.x"), said("user", "Is it good?")]
        return logged([*opening, said("assistant", first_reply or reply["content"]), *rest])

    run = opened(faithful, tmp_path, [one for name in range(40) for one in about(name)], options=["eval.prompts=8"])
    measured = names_in(run.reader.chat.tokenizer.decode(request.input_ids) for request in run.prompts.requests)
    assert (len(measured), measured & names_in(prompt for prompt, _ in trained(run))) == (2, set())


def test_a_worked_example_that_a_measured_prompt_shares_leaves_nothing_out(faithful, tmp_path):
    records = [chat(f"app{app}", 1) + chat(f"{app}-{number}", 1) for app in range(21) for number in range(21)]
    prompts = tiny.write_lines(tmp_path / "prompts.jsonl", [{"messages": chat("app0", 1) + chat("new", 1)}])
    run = opened(faithful, tmp_path, records, options=[f"eval.path={prompts}", "eval.prompts=1"])
    assert run.sampler.epoch_samples == len(records) + 21  # each example is trained once


def test_prompts_that_were_logged_after_the_template_are_joined_too(target, tmp_path):
    records = [one for name in range(20) for one in logged(chat(name, 3), CLIENTS["time"])]
    completions = [
        {"request": {"prompt": prompt}, "response": {"choices": [{"text": reply, "finish_reason": "stop"}]}}
        for record in records
        for prompt in served_prompts(target, [record])
        for reply in [record["response"]["choices"][0]["message"]["content"]]
    ]
    run = opened(target, tmp_path, completions + completions[:9], options=["eval.prompts=9"])
    prompts = [prompt for prompt, _ in trained(run)]
    assert (len(run.prompts.requests), len(prompts), len(names_in(prompts))) == (3, 57, 19)


def test_regenerating_answers_each_request_once_and_only_those_answers_train(target, cluster, tmp_path):
    records = [one for name in range(20) for one in logged(chat(name, 3), CLIENTS["window"])]
    records += logged(tool_loop("a"), tools=TOOLS) + logged(chat("b"), CLIENTS["time"])
    data = tiny.write_lines(tmp_path / "logs.jsonl", records + records[:5])
    runs.job("regenerate", tmp_path / "new", data, f"target.path={target}", "decode.max_new_tokens=3")
    answers = tiny.read_lines(tmp_path / "new" / "data.jsonl")
    assert [sum("token_ids" in message for message in one["messages"]) for one in answers] == [1] * len(records)

    run = opened(target, tmp_path, answers)
    assert sorted(prompt for prompt, _ in trained(run)) == served_prompts(target, records)
    run = opened(target, tmp_path, answers[:60], options=["eval.prompts=9"])
    assert (len(run.prompts.requests), len(names_in(prompt for prompt, _ in trained(run)))) == (3, 19)


def test_a_log_that_changes_or_was_answered_turn_by_turn_is_not_asked_again(cluster, tmp_path, monkeypatch, capsys):
    """The releases answered all of each record's turns, under the key of the record without any reply."""
    records = logged(
        [said(role, f"w{number}") for number, role in enumerate(["user", "assistant"] * 4)], temperature=0.7
    )
    folder = tmp_path / "run"
    runs.job("regenerate", folder, tiny.write_lines(tmp_path / "logs.jsonl", records[:1]))
    second = without_replies(recognise(Record("here", records[1]), Columns(), need_response=False))
    messages = [{**one, "content": one["content"] or "w9"} for one in second.messages]
    with (folder / ".journal.jsonl").open("ab") as journal:
        text = json.dumps({"messages": messages, "truncated": False}) + "\n"
        journal.write(line_for(f"{content_key(second)}-1".encode(), text.encode()))

    asked = []
    answer_all = regenerate.answer_all
    monkeypatch.setattr(regenerate, "answer_all", lambda *given: asked.append(given[2]) or answer_all(*given))
    for count in (3, 4):
        runs.job("regenerate", folder, tiny.write_lines(tmp_path / "logs.jsonl", records[:count]))
    assert asked == [1, 1]
    assert "decode.temperature=0, and 4 requests in the logs had another value, mostly 0.7" in capsys.readouterr().out
    answers = tiny.read_lines(folder / "data.jsonl")
    assert answers[1]["messages"] == [messages[0], {**messages[1], "weight": 0}, *messages[2:]]

    runs.job("regenerate", folder, tiny.write_lines(tmp_path / "logs.jsonl", records[2:]))  # as a log is rotated
    assert (asked, tiny.read_lines(folder / "data.jsonl")) == ([1, 1], answers[2:])
