"""Seeded property tests: an odd value or a damaged file gives the right result, or one clear message."""

import json
import os
import random
import shutil
from contextlib import contextmanager, nullcontext, suppress

import pytest
import torch
from safetensors.torch import load_file, save_file

from jobs.config.loading import Invocation
from jobs.config.merging import Written
from jobs.config.reference import entries
from jobs.config.saving import save_config
from jobs.config.validation import validate
from jobs.config.values import values_of
from jobs.launch import cli
from jobs.training.run import open_run
from pipeline.errors import UserError
from pipeline.serving.folder import read_drafter
from tests import runs, tiny

SEED = int(os.environ.get("BLOCKDRAFT_TEST_SEED", 0))
ODD_TEXTS = [
    *("0", "-1", "1", "0.5", "1e308", "1e-320", "nan", "inf", str(2**63), str(10**12), "true", "null", "''", "abc"),
    *(
        "[]",
        "[a]",
        "[1,2]",
        "[[1]]",
        "[null]",
        "{}",
        "{a:1}",
        "~nouser/x",
        "\udc80",
        "a" * 300,
        "${seed}",
        "???",
        "é *",
    ),
]
ODD_JSON = [None, [], {}, "", "abc", 0, -1, 1.5, True, 10**30, [None], {"a": 1}, float("nan")]
ODD_VALUES = [*ODD_JSON, 1, 1e308, 1e-320, 10**12, 2**63, ["a"], [1, 2], [[1]], "~nouser/x", "\udc80", "\0", "a" * 300]
KEYS = sorted({entry.key.replace("NAME", "lk") for entry in entries()})
PLANNED_EACH = 3


@contextmanager
def right_or_one_message(case):
    try:
        yield
    except UserError as error:
        assert len(str(error).split()) > 5, case
        assert "Traceback" not in str(error), case
        assert "Gave up after" not in str(error), case
    except Exception as error:
        error.add_note(f"The case: {case!r}")
        raise


def test_odd_text_for_the_settings_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    choices = random.Random(SEED)
    for text in ODD_TEXTS:
        override = f"{choices.choice(KEYS)}={text}"
        with right_or_one_message(override):
            runs.settings(override)


def test_every_odd_value_for_every_setting(chats, tmp_path, monkeypatch):
    """All go through the schema, and some of those that it accepts through all else that comes before Ray."""
    monkeypatch.chdir(tmp_path)
    usual = json.dumps(values_of(runs.settings(*runs.arguments("train", "out", chats, "eval.prompts=1"))))
    choices = random.Random(SEED)
    for key in KEYS:
        accepted = []
        for value in ODD_VALUES:
            owner = values = json.loads(usual)
            *sections, name = key.split(".")
            for section in sections:
                owner = owner[section]
            owner[name] = value
            with right_or_one_message((key, value)):
                accepted.append((value, validate(values)))
        for value, settings in choices.sample(accepted, min(PLANNED_EACH, len(accepted))):
            with right_or_one_message((key, value)), suppress(OSError):  # which the command line words for the user
                run = open_run(Invocation(settings, tmp_path, Written(), set(), []), gpus=0)
                assert settings.schedule.span_at(run.job.identity.steps - 1, run.job.identity.steps)
                assert settings.train.batch_size > 100 or run.sampler.feeds(0)
                save_config(settings, tmp_path, "train")


def damaged(data, choices):
    """Yield the bytes of a file as accidents and editors leave them."""
    place = choices.randrange(len(data) + 1)
    yield from (b"", data[:place], data[:place] + b"\xff\x00" + data[place + 2 :], b"[]\n", b"null\n")
    lines = [data] if data.startswith(b"{\n") else data.splitlines()
    for _ in range(3 if data.startswith((b"{\n", b'{"')) else 0):
        number = choices.randrange(len(lines))
        key, brace, rest = lines[number].partition(b"{")
        value = json.loads(brace + rest)
        owner = value
        name = choices.choice(list(owner))
        while isinstance(owner[name], dict) and owner[name] and choices.random() < 0.8:
            owner = owner[name]
            name = choices.choice(list(owner))
        owner[name] = choices.choice(ODD_JSON)
        yield b"\n".join([*lines[:number], key + json.dumps(value).encode(), *lines[number + 1 :], b""])


def each_damage(whole, folder, names, most=8):
    """Restore `folder` from `whole` with one file damaged, again and again."""
    choices = random.Random(SEED)
    for name in names:
        versions = list(damaged((whole / name).read_bytes(), choices))
        for data in choices.sample(versions, min(most, len(versions))):
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(whole, folder, symlinks=True)
            (folder / name).write_bytes(data)
            yield name, data[:2000]


def stored_files(folder):
    names = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    return sorted(name for name in names if name.parts[0] != "logs" and name.suffix != ".lock" and name.name != ".lock")


def test_damage_to_every_file_of_a_run(cluster, chats, tmp_path):
    options = ("train.steps=2", "train.checkpoint_every=1", "eval.prompts=1", "eval.every=1", "decode.max_new_tokens=2")
    whole = runs.job("train", tmp_path / "whole", chats, *options, "decode.baseline=false", "decode.timed_prompts=0")
    folder = tmp_path / "run"
    finished = 0
    for case in each_damage(whole, folder, stored_files(whole), most=1):
        with right_or_one_message(case):
            cli.run("train", [f"output_dir={folder}"])
            torch.testing.assert_close(*(load_file(run / "draft/model.safetensors") for run in (folder, whole)))
            finished += 1
    assert finished > 5


def test_damage_to_a_journal(cluster, chats, tmp_path):
    whole = runs.job("regenerate", tmp_path / "whole", chats, "data.limit=4")
    expected = tiny.read_lines(whole / "data.jsonl")
    folder = tmp_path / "run"
    header = (whole / ".journal.jsonl").read_bytes().splitlines(keepends=True)[0]
    mended = 0
    for case in each_damage(whole, folder, [".journal.jsonl"] * 2):
        is_mendable = (folder / ".journal.jsonl").read_bytes().startswith(header)  # it still says what was asked
        with nullcontext() if is_mendable else right_or_one_message(case):
            runs.job("regenerate", folder, chats, "data.limit=4")
            assert tiny.read_lines(folder / "data.jsonl") == expected, case
            mended += is_mendable
    assert mended


def test_damage_to_tokenised_data_is_mended(chats, tmp_path):
    expected = runs.summary(runs.job("prepare", tmp_path / "out", chats, f"data.cache_dir={tmp_path / 'whole'}"))
    names = stored_files(tmp_path / "whole")
    for case in each_damage(tmp_path / "whole", tmp_path / "cache", names, most=2):
        runs.job("prepare", tmp_path / "out", chats, f"data.cache_dir={tmp_path / 'cache'}")
        assert runs.summary(tmp_path / "out") == expected, case
        assert all((tmp_path / "cache" / n).read_bytes() == (tmp_path / "whole" / n).read_bytes() for n in names), case


def test_damage_to_a_target(chats, tmp_path):
    def opened():
        return runs.opened_run(*runs.arguments("train", tmp_path, chats, f"target.path={tmp_path / 'target'}"))

    shutil.copytree(tiny.TARGET, tmp_path / "target")
    samples = opened().sampler.epoch_samples
    assert samples == 40
    accepted = 0
    for case in each_damage(tiny.TARGET, tmp_path / "target", stored_files(tiny.TARGET), most=4):
        name, data = case
        with right_or_one_message(case):
            assert opened().sampler.epoch_samples == samples, case
            assert name.suffix == ".jinja" or data.strip() not in (b"", b"[]", b"null"), case
            accepted += 1
    assert accepted  # such as with an odd value that nothing reads


@pytest.mark.parametrize("name", tiny.KINDS)
def test_every_odd_value_in_a_drafters_config(name, tmp_path):
    folder = tmp_path / "draft"
    whole = tiny.saved_drafter(name, tmp_path / "whole")
    for case in each_damage(whole, folder, ["model.safetensors", "config.json"]):
        with right_or_one_message(case):
            read_drafter(str(folder), tiny.spec())
    stored = json.loads((whole / "config.json").read_text())
    shutil.copy(whole / "model.safetensors", folder)
    batch = tiny.random_batch()
    for key in stored:
        for value in ODD_JSON:
            (folder / "config.json").write_text(json.dumps({**stored, "dflash_config": {}, key: value}))
            with right_or_one_message((key, value)):
                drafter = read_drafter(str(folder), tiny.spec())
                assert drafter(batch, tiny.random_states(batch)[0], tiny.vocabulary()).isfinite().all(), (key, value)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", "[]", "does not hold a JSON object"),
        ("config.json", "null", "does not hold a JSON object"),
        ("generation_config.json", '{"eos', r"generation_config\.json is not valid JSON"),
        ("generation_config.json", '{"eos_token_id": {}}', "eos_token_id"),
    ],
)
def test_a_damaged_config_is_named(name, text, message, chats, tmp_path):
    (shutil.copytree(tiny.TARGET, tmp_path / "target") / name).write_text(text)
    with pytest.raises(UserError, match=message):
        runs.job("prepare", tmp_path / "out", chats, f"target.path={tmp_path / 'target'}")


def test_a_drafter_with_nan_is_refused(chats, tmp_path):
    file = tiny.saved_drafter("dflash", tmp_path / "draft") / "model.safetensors"
    weights = load_file(file)
    weights["fc.weight"][0, 0] = torch.nan
    save_file(weights, file)
    for command, key in (("eval", "draft"), ("train", "train.init_from")):
        with pytest.raises(UserError, match=r"fc\.weight holds NaN"):
            runs.job(command, tmp_path / "out", chats, f"{key}={file.parent}")
