import json
import time

import pytest

from actors.target_worker import TargetWorker
from jobs.cluster import places
from jobs.launch import cli
from pipeline.data.journal import Journal
from pipeline.decoding.requests import DecodeOptions, Grammar, Request
from pipeline.errors import UserError
from tests import runs, tiny

PROMPTS = [{"prompt": f"w{n} w{n + 7} w3"} for n in range(6)]


def test_every_turn_is_answered_by_the_target_and_trains_on_those_very_tokens(cluster, tmp_path, capsys):
    from pipeline.data.prepared import Prepared

    talk = [{"role": role, "content": f"w{n}"} for n, role in enumerate(["user", "assistant", "user", "assistant"])]
    rows = [
        {"messages": [{"role": "user", "content": "w9"}, *talk[1:]], "regex": "w1w2"},
        {"messages": talk},
        {"input_ids": tiny.prompts()[0]},
        PROMPTS[0],
        PROMPTS[0],
    ]
    data = (
        runs.job("regenerate", tmp_path / "new", tiny.write_lines(tmp_path / "old.jsonl", rows), "cluster.capturers=2")
        / "data.jsonl"
    )
    both, cut, tokens, *twins = tiny.read_lines(data)
    assert "replies in 2 records. If the target wrote them, regenerate.keep_replies" in capsys.readouterr().out

    assert [message.get("token_ids") for message in both["messages"]] == [None, [1, 2, 46], None, [1, 2, 46]]
    assert (both["truncated"], cut["truncated"], len(cut["messages"])) == (False, True, 4)
    plain = tiny.decoder().decode([Request([44, 0, 46, 45]), Request(tiny.prompts()[0])], DecodeOptions(16))
    assert cut["messages"][1]["token_ids"] == plain[0].output_ids
    assert tokens["input_ids"] == tiny.prompts()[0] + plain[1].output_ids
    assert twins[0] == twins[1]

    runs.job("prepare", tmp_path / "prepared", data, f"data.cache_dir={tmp_path / 'cache'}")
    assert json.loads((tmp_path / "prepared" / "summary.json").read_text())["kept"] == 5
    ids, supervised = Prepared(next((tmp_path / "cache").glob("*/")))[1]
    assert ids[~supervised].tolist() == [44, 0, 46, 45, 46, 44, 2, 46, 45]
    assert ids[supervised].tolist() == plain[0].output_ids + cut["messages"][3]["token_ids"]


def test_by_default_an_answer_runs_to_the_end_of_its_sample_and_a_deleted_prompt_is_forgotten(cluster, tmp_path):
    def regenerate(rows, *more):
        data = tiny.write_lines(tmp_path / "prompts.jsonl", rows)
        given = [one for one in runs.arguments("regenerate", tmp_path / "run", data, *more) if "new_tokens" not in one]
        cli.run("regenerate", [*given, "data.max_length=160"])
        return tiny.read_lines(tmp_path / "run" / "data.jsonl"), (tmp_path / "run" / ".journal.jsonl").read_text()

    answers, _ = regenerate([*PROMPTS[:4], {"prompt": "w1 " * 156}])
    assert {len(answer["messages"][1]["token_ids"]) for answer in answers if answer["truncated"]} == {160 - 6}
    assert len(answers) == 4
    kept, journal = regenerate(PROMPTS[1:4], "data.limit=1")
    assert kept == answers[1:2]
    assert [one["prompt"] in journal for one in PROMPTS[:4]] == [False, True, True, True]


class Slow(TargetWorker):
    def check_installation(self):
        """Load all that answers need, and make each pass of the target take a tenth of a second more."""
        self._engine("plain").generate(
            [Request(self._chat.tokenizer.encode("w1"), 0, Grammar("regex", "w1"))], DecodeOptions(2)
        )
        self._engine("plain")._model.decoder.layers[0].register_forward_hook(lambda *_: time.sleep(0.1))


@pytest.mark.system
def test_a_batch_that_outlasts_the_timeout_goes_on_and_its_answers_are_saved_as_they_end(
    cluster, tmp_path, monkeypatch
):
    seconds = 8
    monkeypatch.setattr(places, "TargetWorker", Slow)
    rows = [{**PROMPTS[0], "regex": "w1w2"}, {**PROMPTS[1], "regex": f"(w3){{{10 * seconds}}}"}]
    journal = tmp_path / "run" / ".journal.jsonl"
    saved = []
    add = Journal.add
    monkeypatch.setattr(Journal, "add", lambda *given: (add(*given), saved.append(journal.read_text().count("\n"))))
    data = tiny.write_lines(tmp_path / "prompts.jsonl", rows)
    runs.job("regenerate", tmp_path / "run", data, "decode.max_new_tokens=120", f"cluster.timeout={seconds / 2}")
    assert saved == [2, 3]
    answers = [row["messages"][1]["token_ids"] for row in tiny.read_lines(tmp_path / "run" / "data.jsonl")]
    assert answers == [[1, 2, 46], [*[3] * 10 * seconds, 46]]


@pytest.mark.system
def test_a_killed_run_resumes_on_reordered_input_without_loss_or_repeats(cluster, tmp_path, capsys):
    rows = [{"prompt": f"w{n // 8} w{n % 8}"} for n in range(24)]
    data = tiny.write_lines(tmp_path / "prompts.jsonl", rows)
    folder = tmp_path / "run"
    options = ("decode.temperature=1", "decode.top_k=20", "decode.batch_size=1", "decode.max_new_tokens=40")
    journal = folder / ".journal.jsonl"
    with runs.background(runs.command_line("regenerate", folder, data, *options), tmp_path / "log") as job:
        runs.wait_until(lambda: journal.exists() and journal.read_text().count("\n") > 3, pause=0.002, process=job)
        job.kill()
    before = journal.read_text()
    done = before.count("\n") - 1
    journal.write_text(before + 'half-1 {"messages": [')

    with pytest.raises(UserError, match=r"before decode\.temperature changed"):
        runs.job("regenerate", folder, data, "decode.temperature=0.5", *options[1:])
    runs.job("regenerate", folder, tiny.write_lines(data, rows[::-1]), *options[1:])  # which keeps its temperature
    assert 3 <= done < 24
    assert f"Resuming: {done} of 24" in capsys.readouterr().out
    assert journal.read_text().startswith(before)
    assert journal.read_text().count("\n") == 1 + 24
    resumed = tiny.read_lines(folder / "data.jsonl")
    assert [row["messages"][0]["content"] for row in resumed] == [row["prompt"] for row in rows[::-1]]
    assert resumed == tiny.read_lines(runs.job("regenerate", tmp_path / "unbroken", data, *options) / "data.jsonl")
