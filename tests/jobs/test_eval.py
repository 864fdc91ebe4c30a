import json

import pytest
import torch

from pipeline.decoding.lookup import replay_lookup
from pipeline.decoding.statistics import acceptance
from pipeline.errors import UserError
from pipeline.serving.folder import write_drafter
from tests import runs, tiny


def test_eval_reports_each_set_in_input_order_across_actors(cluster, tmp_path, capsys):
    second = tiny.write_lines(
        tmp_path / "chat.jsonl", [{"prompt": ["w1 w2", "a later turn"]}, {"question": "w3", "regex": "w5w6"}]
    )
    draft = f"draft={tiny.GOLDEN / 'drafts' / 'dspark'}"
    data = f"[{tiny.GOLDEN / 'prompts.jsonl'},{second}]"
    runs.job("eval", tmp_path, data, draft, "decode.max_new_tokens=24", "cluster.capturers=2", "decode.batch_size=1")

    rows = tiny.read_lines(tmp_path / "generations.jsonl")
    summary = json.loads((tmp_path / "summary.json").read_text())
    for row, golden in zip(rows[:3], tiny.read_lines(tiny.GOLDEN / "expected" / "dspark.jsonl"), strict=True):
        assert (row["output_ids"], row["rounds"][: len(golden["rounds"])]) == (golden["output_ids"], golden["rounds"])
    assert [row["set"] for row in rows] == ["prompts"] * 3 + ["chat"] * 2
    assert (rows[3]["input_ids"], rows[4]["text"]) == ([44, 1, 2, 46, 45], "w5 w6")

    for figures, own in ((summary, rows), (summary["sets"]["prompts"], rows[:3])):
        accepted = [one["accepted"] for row in own for one in row["rounds"]]
        low, high = figures["accept_length_interval"]
        assert low < figures["accept_length"] == pytest.approx(1 + sum(accepted) / len(accepted))
        assert figures["accept_length"] < high
    assert summary["identical_to_plain"]
    assert (summary["by_context"][0]["prompts"], summary["prompts_past_training"]) == (5, None)
    assert summary["speedup"] == pytest.approx(summary["tokens_per_second"] / summary["plain_tokens_per_second"])
    assert f"Accepted length: {summary['accept_length']:.2f}" in capsys.readouterr().out


def test_a_later_turn_follows_the_targets_own_answer(cluster, tmp_path):
    data = tiny.write_lines(tmp_path / "two.jsonl", [{"turns": ["w1", "w2"], "regex": "w5w6"}])
    draft = f"draft={tiny.GOLDEN / 'drafts' / 'dspark'}"
    folder = runs.job("eval", tmp_path / "out", data, draft, "decode.every_turn=true")
    first, second = tiny.read_lines(folder / "generations.jsonl")
    assert (second["turn"], second["input_ids"]) == (2, [*first["input_ids"], 5, 6, 46, 44, 2, 46, 45])
    summary = runs.summary(folder)
    assert [turn["prompts"] for turn in summary["sets"]["two"]["turns"]] == [1, 1]
    assert summary["identical_prompts"] == 2


def test_eval_compares_with_lookup_and_another_drafter_and_never_deploys_one_that_is_not_accepted(
    cluster, chats, tmp_path, monkeypatch
):
    never = tiny.random_drafter()
    never.keep_tokens(torch.tensor([47]), tiny.vocabulary())  # the mask token, which the grammar rules out
    write_drafter(tmp_path / "never", never, torch.float32)
    other = tiny.GOLDEN / "drafts" / "dspark"
    (tmp_path / "lookup").mkdir()
    monkeypatch.chdir(tmp_path)
    common = ("data.limit=8", "decode.regex=(w[0-9]+)+")
    against = f"eval.against=[lookup,{other}]"
    folder = runs.job("eval", tmp_path / "out", chats, "draft=never", against, "decode.concurrency=[1,3]", *common)
    alone = runs.job("eval", tmp_path / "alone", chats, f"draft={other}", "decode.timed_prompts=0", *common)

    summary = runs.summary(folder)
    rows = tiny.read_lines(folder / "generations.jsonl")
    replayed = acceptance([replay_lookup(row["input_ids"], row["output_ids"], 3) for row in rows]).accept_length
    lengths = {"lookup": replayed, str(other): runs.summary(alone)["accept_length"]}
    assert {one["name"]: one["accept_length"] for one in summary["against"]} == lengths
    assert [one["difference"] for one in summary["against"]] == [1 - length for length in lengths.values()]
    assert (summary["deploy"], summary["against"][0]["verdict"], summary["command"]) == ("no", "worse", None)
    assert [one["arm"]["kind"] for one in summary["tried"]] == ["drafter", "other", "plain"]
    for one in summary["speed"]:
        assert one["speedup_interval"][0] < one["speedup"] < one["speedup_interval"][1]
        assert 0 < one["first_token_seconds"] < one["p95_seconds"]
    assert [one["concurrency"] for one in summary["speed"]] == [1, 3]
    assert "- lookup\n" in (folder / "config.yaml").read_text()
    assert (runs.summary(alone)["speed"], runs.summary(alone)["timed_with"]) == ([], None)


@pytest.mark.parametrize("command", ["eval", "train", "build"])
def test_a_drafter_to_compare_with_is_checked_before_any_work(command, chats, tmp_path):
    draft = [f"draft={tiny.GOLDEN / 'drafts' / 'dspark'}"] if command == "eval" else ["eval.prompts=1"]
    with pytest.raises(UserError, match=r"eval\.against: .*nowhere"):
        runs.job(command, tmp_path / "out", chats, *draft, f"eval.against={tmp_path / 'nowhere'}")
    assert not (tmp_path / "out" / "logs").exists()
