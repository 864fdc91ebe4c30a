"""A plan takes its lengths from the data and the target, and says what it leaves out."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

from actors.runtime.object_store import check_held
from jobs.launch import cli
from jobs.planning import choices, counting
from jobs.planning.pricing import open_pricer
from jobs.resolving.job import Rows
from pipeline.data.chat.template import ChatFormat
from pipeline.errors import UserError
from tests import runs, tiny, traffic
from tests.configs import save_config
from tests.families import edit_config

TEMPLATE_TOKENS = 3


def prompts_of(lengths, folder):
    random = np.random.default_rng(0)
    records = [{"prompt": tiny.words(random, length - TEMPLATE_TOKENS)} for length in lengths]
    return tiny.write_lines(folder / "prompts.jsonl", records)


def plan(target, data, folder, *overrides):
    given = [f"target.path={target}", f"data.path={data or 'null'}", f"output_dir={folder / 'plan'}"]
    cli.run("plan", [*given, *overrides])
    return json.loads((folder / "plan" / "plan.json").read_text())


@pytest.fixture
def large(model):
    """The tiny target's tokenizer, under the config of a large one."""
    return save_config("qwen3-8b", model)


@pytest.mark.parametrize("gpus", [0, 8])
def test_a_sample_has_room_for_the_longest_prompt_and_its_answer(gpus, model, tmp_path):
    target = save_config("qwen3-8b", model) if gpus else edit_config(model, max_position_embeddings=16384)
    account = plan(target, prompts_of([50] * 20 + [6000] * 20, tmp_path), tmp_path, f"plan.gpus={gpus}")
    chosen = account["chosen"]
    answer = chosen.get("regenerate.max_new_tokens") or chosen["decode.max_new_tokens"]
    assert 6000 + answer <= chosen["data.max_length"] < 6300 + answer
    assert (account["fits"], account["left_out"]["too_long"]) == (True, 0)
    assert account["assumptions"][0].startswith("40 prompts of about 3,025 tokens")


def test_answers_are_planned_within_the_targets_positions(large, tmp_path):
    chosen = plan(edit_config(large, max_position_embeddings=2048), None, tmp_path, "plan.gpus=8")["chosen"]
    assert chosen["regenerate.max_new_tokens"] < chosen["data.max_length"] == 2040


def test_prompts_past_the_targets_positions_are_said_to_be_left_out(large, tmp_path, capsys):
    data = prompts_of([50] * 30 + [45_000] * 2, tmp_path)
    account = plan(large, data, tmp_path, "plan.gpus=8", "data.max_length=65536")
    assert account["left_out"]["too_long"] == 2
    said = " ".join(capsys.readouterr().out.split())
    assert "2 records, whose prompts of up to 45,000 tokens leave no room to answer within the target's 40,960" in said
    assert plan(large, data, tmp_path, "plan.gpus=8")["chosen"]["data.max_length"] < 4096


def test_an_outlier_that_the_memory_cannot_hold_is_left_out_and_the_rest_fits(model, tmp_path):
    target = edit_config(save_config("qwen3-1.7b", model), max_position_embeddings=262_144)
    data = prompts_of([50] * 30 + [200_000], tmp_path)
    account = plan(target, data, tmp_path, "plan.gpus=1", "plan.gpu=rtx4090")
    assert (account["fits"], account["left_out"]["too_long"]) == (True, 1)


def test_later_turns_are_not_given_up_for_speed_and_a_limit_that_cuts_them_is_said(large, tmp_path, capsys):
    chats = [{"messages": traffic.chat(f"c{number}", 1 if number < 22 else 20)} for number in range(40)]
    data = tiny.write_lines(tmp_path / "chats.jsonl", chats)
    account = plan(large, data, tmp_path, "plan.gpus=8", "train.steps=20000")
    assert account["chosen"]["data.max_length"] > 20 * 800
    assert account["left_out"]["cut_short"] == 0
    assert plan(large, data, tmp_path, "plan.gpus=8", "data.max_length=4096")["left_out"]["cut_short"] == 18
    assert capsys.readouterr().out.count("Cut short: about 18 records") == 1


def test_the_engine_has_room_for_the_prompts_of_eval_path(model, tmp_path):
    target = edit_config(save_config("qwen3-1.7b", model), max_position_embeddings=262_144)
    given = ("plan.gpus=1", "plan.gpu=rtx4090")
    account = plan(target, None, tmp_path, *given, f"eval.path={prompts_of([50, 12_000], tmp_path)}")
    assert account["engine_arguments"]["capture"]["max_total_tokens"] > 12_512


def test_a_length_that_would_lose_the_data_does_not_fit_and_nothing_is_answered(model, tmp_path):
    target = edit_config(model, max_position_embeddings=8192)
    data = prompts_of([20] * 4 + [900] * 4, tmp_path)
    message = (
        r"4 of the 8 records .* within 500 tokens\. That limit comes from data.max_length=500.*fit with data.max_l"
    )
    with pytest.raises(UserError, match=message):
        runs.job("build", tmp_path / "run", data, f"target.path={target}", "data.max_length=500")
    assert not (tmp_path / "run" / ".journal.jsonl").exists()


def test_a_long_prompt_is_tokenised_wherever_it_stands(tmp_path, monkeypatch):
    monkeypatch.setattr(counting, "FIRST_TOKENISED", 5)
    lengths = [*np.random.default_rng(0).integers(100, 200, 60), 5000, 150]
    data = runs.settings(f"data.path={prompts_of(lengths, tmp_path)}").data
    (source,) = counting.count_workload(data, None, ChatFormat(tiny.spec())).sources
    assert source.first[60] == 5000
    assert source.first == pytest.approx(lengths, rel=0.1)


@pytest.mark.parametrize(
    ("records", "last_turn_only", "answers"),
    [
        (traffic.logged(traffic.chat("a", 20)), False, 20),
        (traffic.logged(traffic.chat("a", 20)), True, 20),
        ([{"messages": traffic.chat("a", 20)}], False, 20),
        ([{"messages": traffic.chat("a", 20)}], True, 1),
    ],
    ids=["log", "log, last turn", "chat", "chat, last turn"],
)
def test_each_reply_is_priced_and_answered_once(records, last_turn_only, answers, model, cluster, tmp_path):
    target = edit_config(model, max_position_embeddings=8192)
    file = tiny.write_lines(tmp_path / "log.jsonl", records)
    given = (f"target.path={target}", f"data.last_turn_only={last_turn_only}", "decode.max_new_tokens=2")
    load = counting.count_workload(runs.settings(f"data.path={file}", *given).data, None, ChatFormat(tiny.spec()))
    written = tiny.read_lines(runs.job("regenerate", tmp_path / "run", file, *given) / "data.jsonl")
    assert sum("token_ids" in message for record in written for message in record["messages"]) == answers
    assert load.sources[0].answers.sum() == answers


def test_build_trains_on_prompts_of_6000_tokens_and_reports_the_one_left_out(model, cluster, tmp_path):
    target = edit_config(model, max_position_embeddings=8192)
    data = prompts_of([6000] * 3 + [9000], tmp_path)
    small = ("train.steps=2", "train.batch_size=1", "eval.prompts=0", "wandb.mode=disabled")
    folder = runs.job("build", tmp_path / "run", data, f"target.path={target}", *small)
    assert min(tokens for (tokens,) in runs.metrics(folder, "tokens")) > 6000
    use = runs.summary(folder)["data"]
    assert (use["kept"], use["skipped"], use["truncated"]) == (3, 1, 0)
    assert "1 skipped, where the record has a prompt that leaves no room" in (folder / "report.html").read_text()
    for file in ("report.html", "draft/README.md"):
        assert "Longer than that: 1 record of its data, left out or cut" in (folder / file).read_text()


def test_a_chat_is_priced_once_and_a_window_by_its_rows(large, tmp_path):
    random = np.random.default_rng(0)
    turns = [("user", 3000), ("assistant", 20)] * 8
    chats = [{"messages": [traffic.said(role, tiny.words(random, size)) for role, size in turns]} for _ in range(4)]
    given = (f"target.path={large}", f"data.path={tiny.write_lines(tmp_path / 'chats.jsonl', chats)}", "plan.gpus=8")
    pricer = open_pricer(runs.settings(*given, "eval.prompts=0", "cache.budget_gb=1000", command="plan"), ())
    full, sliding = (pricer.price(more).estimate for more in ({}, {"drafter.sliding_window": 256}))
    rewritten = replace(pricer, workload=replace(pricer.workload, keeps_history=False)).price({}).estimate
    assert full.job.identity.steps == rewritten.job.identity.steps == 3 * 4 * 8 / 4
    assert rewritten.training_seconds["capturers"] == pytest.approx(4.5 * full.training_seconds["capturers"], rel=0.01)
    assert sliding.training_seconds["trainers"] < full.training_seconds["trainers"] / 5
    assert sliding.disk_gb["feature_cache"] < full.disk_gb["feature_cache"] / 5
    assert (sliding.job.rows.most, full.job.rows.most) == (255 + sliding.longest_answer, 32_768)


def test_a_kept_log_is_priced_as_the_chat_that_it_holds(large, tmp_path):
    random = np.random.default_rng(0)
    chat = [traffic.said(role, tiny.words(random, size)) for role, size in [("user", 300), ("assistant", 20)] * 8]
    seconds = []
    for name, records in {"log": traffic.logged(chat), "chat": [{"messages": chat}]}.items():
        data = f"data.path={tiny.write_lines(tmp_path / f'{name}.jsonl', records)}"
        given = (f"target.path={large}", data, "plan.gpus=8", "eval.prompts=0", "regenerate.keep_replies=true")
        estimate = open_pricer(runs.settings(*given, command="plan"), ()).price({}).estimate
        seconds.append(estimate.training_seconds["capturers"] / estimate._prefill_seconds)
    assert seconds[0] == pytest.approx(seconds[1], rel=0.05)


def test_an_outlier_takes_its_own_room_in_the_store_and_none_of_the_windows(large, tmp_path):
    given = ("plan.gpus=8", "data.max_length=40000")
    chosen = plan(large, prompts_of([50] * 30 + [36_000], tmp_path), tmp_path, *given)["chosen"]
    assert chosen["cluster.window"] == 16
    assert chosen["cluster.store_gb"] == math.ceil(1.5 * (15 * 8192 + 40_000) * 6 * 4096 * 2 / 1e9)


@pytest.mark.parametrize(("store_gb", "chosen_gb"), [(16, 16), (100, 25)])
def test_a_store_with_room_for_one_lot_keeps_its_window_and_is_not_outgrown(store_gb, chosen_gb, large):
    given = (f"target.path={large}", "data.path=null", "plan.gpus=4", "cluster.capturers=2", "cluster.trainers=2")
    pricer = open_pricer(runs.settings(*given, command="plan"), ())
    job = pricer.price({"train.batch_size": 512, "train.row_tokens": 8192}).estimate.job
    data = replace(job.identity.data, rows=Rows(4096, 1000, 4096, 10**7))
    job = replace(job, identity=replace(job.identity, data=data))
    chosen = choices.store(replace(pricer.machine, store_bytes=store_gb * 1e9), job)
    assert chosen == {"cluster.window": 8, "cluster.store_gb": chosen_gb}
    check_held(8, job.micro_batch_tokens * job.token_bytes, chosen_gb * 1e9)


@pytest.mark.parametrize(
    ("longest", "given", "window"),
    [(200, [], None), (3000, [], 256), (3000, ["drafter.layer_types=[full_attention]"], None)],
)
def test_a_plan_for_a_cpu_has_a_window_if_prompts_are_long(longest, given, window, model, tmp_path):
    target = edit_config(model, max_position_embeddings=4096)
    account = plan(target, prompts_of([50] * 20 + [longest] * 5, tmp_path), tmp_path, "plan.gpus=0", *given)
    assert account["chosen"].get("drafter.sliding_window") == window
