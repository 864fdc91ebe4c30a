import json

import pytest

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
