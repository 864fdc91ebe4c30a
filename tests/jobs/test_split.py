"""Held out means unseen, and a score on anything else says so."""

import pytest

from pipeline import hub
from pipeline.data.reading.sources import find_source
from pipeline.data.sampling.split import prompts_in
from pipeline.decoding.requests import DecodeOptions
from pipeline.errors import UserError
from tests import runs, tiny
from tests.wandb_files import wandb_history


def plan(tmp_path, data, *overrides):
    return runs.opened_run(*runs.arguments("train", tmp_path / "run", data, *overrides))


def held_out(run):
    return {tuple(request.input_ids) for request in run.prompts.requests}


def test_repeats_other_answers_and_later_turns_fall_on_one_side_across_sources(tmp_path):
    records = tiny.chat_records(100)
    others = tiny.chat_records(100, seed=1)
    reworded = [{"messages": [a["messages"][0], b["messages"][1]]} for a, b in zip(records, others, strict=True)]
    longer = [{"messages": a["messages"] + b["messages"]} for a, b in zip(records, others, strict=True)]
    first = tiny.write_lines(tmp_path / "a.jsonl", records + records + reworded)
    second = tiny.write_lines(tmp_path / "b.jsonl", longer)
    run = plan(tmp_path, f"[{first},{second}]", "eval.prompts=4")
    trained = {
        tuple(one) for part in run.sampler._parts for n in part.replies.samples for one in prompts_in(*part.samples[n])
    }
    assert (len(held_out(run)), held_out(run) & trained, run.prompts.trained_on) == (4, set(), 0)
    assert run.sampler.epoch_samples == 300 - 4 * 3

    tiny.write_lines(first, reworded + records[::-1] + records)
    assert held_out(plan(tmp_path, f"[{first},{second}]", "eval.prompts=4")) == held_out(run)


def test_a_prompt_that_much_of_the_data_shares_is_not_held_out(tmp_path):
    records = tiny.chat_records(10)
    usual = [{"messages": [records[0]["messages"][0], one["messages"][1]]} for one in tiny.chat_records(500, seed=1)]
    run = plan(tmp_path, tiny.write_lines(tmp_path / "a.jsonl", usual + records), "eval.prompts=32")
    assert (len(held_out(run)), run.sampler.epoch_samples) == (9, 501)


def test_what_eval_path_measures_is_left_out_of_training(tmp_path, capsys):
    first, second, third, fourth, unseen, *rest = (record["messages"] for record in tiny.chat_records(9))
    tokens = {"input_ids": [1, 2, 3, 4, 5], "loss_mask": [0, 0, 1, 1, 1]}
    data = tiny.write_lines(tmp_path / "a.jsonl", [first + second, third, tokens, *rest])
    goes_on = [{"role": "system", "content": "w9"}, *third, fourth[0]]
    prompts = tiny.write_lines(tmp_path / "b.jsonl", [first + second[:1], goes_on, {"input_ids": [1, 2]}, unseen])
    run = plan(tmp_path, data, f"eval.path={prompts}", "eval.prompts=9")
    assert "Left out of training: 3 samples" in capsys.readouterr().out
    assert (run.sampler._parts[0].replies.samples.tolist(), run.prompts.description) == (
        [3, 4, 5, 6],
        "held-out prompts",
    )
    with pytest.raises(UserError, match="all the conversations of data"):
        plan(tmp_path, data, f"eval.path={data}", "eval.prompts=9")


@pytest.mark.parametrize("command", ["train", "regenerate", "build"])
def test_an_evaluation_set_is_not_trained_on(command, tmp_path):
    with pytest.raises(UserError, match="is the evaluation set"):
        runs.job(command, tmp_path, "gsm8k")


def test_a_long_held_out_prompt_stays_whole_and_its_answer_is_shortened(tmp_path):
    records = [{"prompt": f"w{n} " + "w1 " * 480, "response": "w2 w3"} for n in range(20)]
    run = plan(tmp_path, tiny.write_lines(tmp_path / "a.jsonl", records), "eval.prompts=1", "decode.max_new_tokens=128")
    (request,) = run.prompts.requests
    assert (len(request.input_ids), request.input_ids[-1]) == (484, 45)
    (answer,) = tiny.decoder().decode([request], DecodeOptions(128), tiny.golden_drafter("dflash"))
    assert len(answer.output_ids) == 512 - 8 - 3 - 484


def test_scores_on_training_prompts_are_named_so(cluster, tmp_path, capsys):
    data = tiny.write_lines(tmp_path / "a.jsonl", tiny.chat_records(5))
    run = runs.job("train", tmp_path / "run", data, "eval.prompts=2", "eval.every=3", "wandb.mode=offline")
    assert list(runs.summary(run / "eval")["sets"]) == ["training_prompts"]
    assert runs.summary(run)["prompts_trained_on"] == 2
    assert {key.partition("/")[0] for key in wandb_history(run)} & {"held_out", "training_prompts"} == {
        "training_prompts"
    }
    for text in (capsys.readouterr().out, (run / "report.html").read_text(), (run / "draft/README.md").read_text()):
        assert "held-out" not in text
        assert "was trained on 2 of the" in text


@pytest.mark.parametrize(
    ("names", "split", "read"),
    [
        (["train.jsonl", "test.jsonl"], "train", ["train.jsonl"]),
        (["data/train-00000-of-1.jsonl", "data/test-00000-of-1.jsonl"], "test", ["data/test-00000-of-1.jsonl"]),
        (["train/0.jsonl", "train/1.jsonl", "val/0.jsonl"], "validation", ["val/0.jsonl"]),
        (["gsm_train_sft.jsonl", "train_gen.jsonl", "test.jsonl"], "train_sft", ["gsm_train_sft.jsonl"]),
        (["training-data/test.jsonl", "training-data/train.jsonl"], None, ["training-data/test.jsonl"]),
        (["contest.jsonl", "train.jsonl"], "train", ["contest.jsonl", "train.jsonl"]),
    ],
)
def test_a_folder_with_splits_follows_the_one_asked_for(names, split, read, tmp_path):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_source(str(tmp_path), split=split).files == tuple(tmp_path / name for name in read)


def test_the_split_is_said_and_a_missing_one_is_refused(tmp_path, capsys):
    (data := tmp_path / "set").mkdir()
    for name, count in (("train", 7), ("test", 3)):
        tiny.write_lines(data / f"{name}.jsonl", tiny.chat_records(count))
    assert plan(tmp_path, data).sampler.epoch_samples == 7
    assert "leaves out 1 file, such as test.jsonl" in capsys.readouterr().out
    with pytest.raises(UserError, match="splits train, test, and none named dev"):
        plan(tmp_path, data, "data.split=dev")


def test_a_stray_folder_does_not_hide_a_hub_id(tmp_path, monkeypatch):
    import huggingface_hub.constants

    model = tmp_path / "hub" / "models--Qwen--Tiny"
    (model / "refs").mkdir(parents=True)
    (model / "refs" / "main").write_text("a" * 40)
    (model / "snapshots").mkdir()
    (model / "snapshots" / ("a" * 40)).symlink_to(tiny.TARGET)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Qwen").mkdir()
    assert hub.find_model("Qwen/Tiny", "target.path").fetch([]).resolve() == tiny.TARGET


def test_named_columns_apply_to_the_evaluation_file_only_where_it_has_them(tmp_path):
    data = tiny.write_lines(tmp_path / "data.jsonl", [{"ask": "w1", "say": "w2 w3"}])
    prompts = tiny.write_lines(tmp_path / "prompts.jsonl", [{"ask": "w4", "prompt": "w5"}, {"prompt": "w6"}])
    columns = ("data.columns.prompt=ask", "data.columns.response=say")
    run = runs.opened_run(*runs.arguments("train", tmp_path, data, *columns, f"eval.path={prompts}", "eval.prompts=2"))
    assert [request.input_ids[1] for request in run.prompts.requests] == [4, 6]
