"""A command replaces only what that same command wrote, and never an input."""

import json
import shutil

import pytest

from jobs.launch.commands import COMMANDS
from pipeline.errors import UserError
from tests import runs, tiny

RELEASED = tiny.ROOT / "tests" / "formats" / "1" / "folders"
NEEDS = {
    "train": ("train.steps=2", "eval.prompts=1", "eval.every=1", "decode.max_new_tokens=2", "wandb.mode=offline"),
    "eval": (f"draft={tiny.GOLDEN / 'drafts' / 'dflash'}", "data.limit=2", "decode.max_new_tokens=8"),
    "prepare": (),
    "plan": (),
    "regenerate": ("data.limit=3", "decode.max_new_tokens=8"),
    "export": (f"checkpoint={RELEASED / 'train'}",),
    "bench": ("bench.shape=tiny", "bench.parts=[]"),
}


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"mine": name}) + "\n")
    return contents(folder)


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "build"])  # whose phases are among these
def test_a_users_files_survive_under_every_name_that_a_command_writes(command, cluster, chats, tmp_path):
    first = runs.job(command, tmp_path / "first", chats, *NEEDS[command])
    names = [name for name in contents(first) if not name.startswith("wandb/offline-run")]
    assert "config.yaml" in names
    runs.job(command, first, chats, *NEEDS[command])  # its own folder it may use again

    harmless = [name for name in names if name.startswith(("logs/", "wandb/", ".lock", "config.yaml"))]
    for number, chosen in enumerate([names, harmless, *([name] for name in names if name not in harmless)]):
        folder = tmp_path / str(number)
        before = plant(folder, chosen)
        if chosen is harmless:
            runs.job(command, folder, chats, *NEEDS[command])
            assert "output_dir" in (folder / f"config.{command}.yaml").read_text()
        else:
            with pytest.raises(UserError, match="output_dir"):
                runs.job(command, folder, chats, *NEEDS[command])
            assert contents(folder).keys() - {".lock"} == before.keys() - {".lock"}
        assert {name: contents(folder)[name] for name in before} == before


@pytest.mark.parametrize("writer", [name for name in COMMANDS if (RELEASED / name).exists()])
def test_a_folder_of_the_first_release_belongs_to_its_command_alone(writer, cluster, tmp_path):
    folder = shutil.copytree(RELEASED / writer, tmp_path / "out")
    data = RELEASED.parent / "twice.jsonl"
    with_summary = {"train", "eval", "prepare"}
    for command in with_summary - {writer} if writer in with_summary else ():
        if (writer, command) == ("prepare", "train"):
            continue
        with pytest.raises(UserError, match="output_dir"):
            runs.job(command, folder, data, *NEEDS[command])
    if writer != "train":  # test_resume.py goes on with that one
        runs.job(writer, folder, data, *NEEDS[writer])
        assert not (folder / "README.new.md").exists()
    if writer == "regenerate":
        assert contents(folder)["data.jsonl"] == contents(RELEASED / writer)["data.jsonl"]


def test_an_output_that_was_changed_since_is_kept(cluster, chats, tmp_path):
    answers = runs.job("regenerate", tmp_path, chats, *NEEDS["regenerate"]) / "data.jsonl"
    answers.write_text(answers.read_text().partition("\n")[2])
    with pytest.raises(UserError, match=r"data\.jsonl has changed since"):
        runs.job("regenerate", tmp_path, chats, *NEEDS["regenerate"])
    assert len(tiny.read_lines(answers)) == 2


def test_an_input_is_never_written_over_even_if_it_is_ours(cluster, chats, tmp_path):
    run = runs.job("train", tmp_path / "run", chats, "train.steps=1", "eval.prompts=1")
    answers = runs.job("regenerate", tmp_path / "answers", chats, *NEEDS["regenerate"])
    (tmp_path / "link.jsonl").symlink_to(answers / "data.jsonl")
    before = contents(tmp_path)
    for command, folder, data, more in (
        ("train", run, chats, f"train.init_from={run / 'draft'}"),
        ("train", run, chats, f"eval.path={run / 'eval' / 'generations.jsonl'}"),
        ("regenerate", answers, tmp_path / "link.jsonl", "seed=0"),
    ):
        with pytest.raises(UserError, match=f"which {command} would write over"):
            runs.job(command, folder, data, more)
    for command, name in (("eval", "eval"), ("export", "draft")):
        with pytest.raises(UserError, match="belongs to the training run"):
            runs.job(command, run / name, chats, *NEEDS[command])
    assert before.items() <= contents(tmp_path).items()
    runs.job("export", run / "draft", None, f"checkpoint={run}")


def test_commands_with_different_files_share_a_folder(cluster, chats, tmp_path):
    runs.job("regenerate", tmp_path, chats, *NEEDS["regenerate"])
    for _ in range(2):
        runs.job("train", tmp_path, tmp_path, "train.steps=1")
        assert runs.summary(tmp_path)["train_samples"] == 3
    assert runs.settings(f"output_dir={tmp_path}").train.steps == 1


@pytest.mark.parametrize("released", [False, True])
def test_an_edited_model_card_is_kept(released, tmp_path, capsys):
    folder = tmp_path / "out"
    if released:
        shutil.copytree(RELEASED / "export", folder)
    else:
        runs.job("export", folder, None, *NEEDS["export"])
    edited = (folder / "README.md").read_text().replace("## Serving", "My notes.\n\n## Serving")
    (folder / "README.md").write_text(edited)
    for step in (3, 6):
        runs.job("export", folder, None, f"checkpoint={RELEASED}/train/checkpoints/step-{step:08d}")
        assert (folder / "README.md").read_text() == edited
        assert f"after step {step}" in (folder / "README.new.md").read_text()
    assert "was edited, so it is kept" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["prepare", "regenerate", "eval"])
@pytest.mark.parametrize("pattern", ["", "**/*.json*"])
def test_outputs_inside_the_data_folder_are_not_read_as_data(command, pattern, cluster, tmp_path):
    tiny.write_lines(tmp_path / "chats.jsonl", [*tiny.chat_records(4), 7])
    needs = [one for one in NEEDS[command] if "limit" not in one]
    counts = []
    for _ in range(2):
        out = runs.job(command, tmp_path / "out", tmp_path / pattern, *needs)
        counts.append([len(tiny.read_lines(file)) for file in out.glob("[a-z]*.jsonl")])
    assert counts[0] == counts[1] == [1 if command == "prepare" else 4]


def test_a_mistake_leaves_no_folder(chats, tmp_path):
    with pytest.raises(UserError):
        runs.job("train", tmp_path / "run", "missing.jsonl")
    assert list(tmp_path.iterdir()) == []


def test_a_full_disk_in_export_keeps_the_earlier_export(tmp_path):
    before = contents(runs.job("export", tmp_path, None, *NEEDS["export"]))
    with pytest.raises(UserError, match=r"could not be written .* Free some disk space"), runs.writes_fail_past(20_000):
        runs.job("export", tmp_path, None, *NEEDS["export"])
    assert contents(tmp_path) == before


def test_prepare_train_export_and_train_again_share_a_folder_but_a_warm_start_from_it_is_refused(
    cluster, chats, tmp_path
):
    options = ("train.steps=2", "train.checkpoint_every=1")
    runs.job("prepare", tmp_path, chats)
    runs.job("train", tmp_path, chats, *options)
    runs.job("export", tmp_path / "draft", None, f"checkpoint={tmp_path / 'checkpoints' / 'step-00000001'}")
    runs.job("train", tmp_path, chats, *options)
    with pytest.raises(UserError, match=r"train\.init_from is .* would write over"):
        runs.job("train", tmp_path, chats, *options, f"train.init_from={tmp_path}")


def test_a_glob_leaves_out_our_settings_too(chats, tmp_path):
    shutil.copy(chats, tmp_path)
    for _ in range(2):
        assert runs.summary(runs.job("prepare", tmp_path / "out", tmp_path / "**" / "*"))["skipped"] == 0
