"""What holds prompts is no more open than their source, and lands in a folder. test_secrets.py has a whole build."""

import os
import shutil
from pathlib import Path

import pytest

from jobs.folders.paths import anchored, existing_path
from jobs.folders.privacy import as_private_as
from pipeline.errors import UserError
from pipeline.files import replacing, write_json
from tests import runs, tiny


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "logs" / "day").mkdir(parents=True)
    return tiny.write_lines(tmp_path / "logs" / "day" / "chats.jsonl", [*tiny.chat_records(4), 7])


def mode_of(path):
    return path.stat().st_mode & 0o777


def new_mode(folder, name, key, *sources):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).unlink(missing_ok=True)
    with as_private_as({key: list(map(str, sources))}, folder), replacing(folder / name) as partial:
        first = mode_of(partial)
    assert mode_of(folder / name) == first
    return first


@pytest.mark.parametrize("key", ["data.path", "eval.path"])
@pytest.mark.parametrize("form", ["{}/logs/day/chats.jsonl", "{}/logs", "{}/**/*.jsonl", "{}/link", "file://{}/logs"])
@pytest.mark.parametrize(("closed", "mode"), [("logs/day/chats.jsonl", 0o640), ("logs/day", 0o700), ("logs", 0o750)])
def test_a_source_is_private_by_its_own_mode_or_by_a_folders(key, form, closed, mode, source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    sources = ("gsm8k", form.format(tmp_path))
    assert new_mode(tmp_path / "run", "report.html", key, *sources) == 0o644
    (tmp_path / closed).chmod(mode)
    assert new_mode(tmp_path / "run", "report.html", key, *sources) == 0o600
    assert new_mode(tmp_path / "run", "draft/model.safetensors", key, *sources) == 0o644


@pytest.mark.parametrize("name", ["s3://bucket/logs.jsonl?" + "a" * 300, "me/logs", "me/logs@main:default:train"])
def test_a_url_or_a_hub_data_set_counts_as_private_and_stays_as_it_is_written(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert new_mode(tmp_path, "data.jsonl", "data.path", name) == 0o600
    assert anchored(name) == existing_path(name) == name


def test_a_team_that_shares_by_its_umask_goes_on_sharing(source, tmp_path):
    os.umask(0o007)
    source.chmod(0o660)
    assert new_mode(tmp_path / "run", "data.jsonl", "data.path", source) == 0o660
    source.chmod(0o600)
    assert new_mode(tmp_path / "run", "data.jsonl", "data.path", source) == 0o600


def test_a_run_stays_private_once_its_source_is_gone(source, tmp_path):
    source.chmod(0o600)
    new_mode(tmp_path / "run", ".record/data-0/tokens.bin", "data.path", source)
    source.unlink()
    assert new_mode(tmp_path / "run", "eval/generations.jsonl", "data.path", source) == 0o600


@pytest.mark.parametrize("mode", [0o600, 0o400, 0o640, 0o664])
def test_a_rewrite_keeps_the_mode_and_is_never_more_open_on_its_way(mode, tmp_path):
    file = tmp_path / "a.json"
    write_json(file, 1)
    file.chmod(mode)
    os.utime(file, (1, 1))
    (tmp_path / ".a.json.partial").write_text("left by a kill")
    with replacing(file) as partial:
        assert (mode_of(partial), partial.read_text()) == (0o600, "")
    assert mode_of(file) == mode and file.stat().st_mtime > 1


def test_earlier_outputs_close_for_a_private_source_and_the_users_own_choices_stay(source, tmp_path):
    out = runs.job("prepare", tmp_path / "out", source, "data.preview=2")
    (out / "logs").mkdir()
    others = [out / "data.jsonl", out / "logs" / "mine.log"]
    for file in others:
        file.write_text("the user's")
    files = [out / "preview.jsonl", out / "skipped.jsonl", *others]
    assert list(map(mode_of, files)) == [0o644] * 4
    (out / "skipped.jsonl").chmod(0o640)
    source.chmod(0o600)
    runs.job("prepare", out, source, "data.preview=2")
    assert list(map(mode_of, files)) == [0o600, 0o640, 0o644, 0o644]


def test_saved_settings_are_as_private_as_the_source_and_the_users_own_file_stays(source, tmp_path):
    out = runs.job("prepare", tmp_path / "out", source)
    (out / "config.train.yaml").write_text("the user's")
    source.chmod(0o600)
    runs.job("plan", out, source, "data.template_options.system='Our own rules.'")
    assert "Our own rules." in (out / "recipe.yaml").read_text()
    modes = {file.name: mode_of(file) for file in out.glob("*.yaml")}
    assert modes.pop("config.train.yaml") == 0o644
    assert {"config.yaml", "recipe.yaml"} <= modes.keys() and set(modes.values()) == {0o600}


@pytest.mark.parametrize("is_chosen", [False, True])
def test_the_caches_are_private_and_earlier_ones_become_so(is_chosen, source, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    home = tmp_path / ("chosen" if is_chosen else "blockdraft")
    shutil.copytree(tiny.ROOT / "tests/formats/1/folders/prepared", home / "prepared")
    (home / "features").mkdir()
    (home / "features" / f"{'0' * 16}-{'0' * 32}.states").touch()
    (home / "features" / "mine").touch()
    chosen = [f"data.cache_dir={home / 'prepared'}", f"cache.dir={home / 'features'}"] if is_chosen else []
    runs.job("prepare", tmp_path / "out", source, *chosen)
    assert [mode_of(entry) for entry in home.glob("prepared/*") if entry.is_dir()] == [0o700] * 2
    assert set(map(mode_of, [*home.glob("prepared/*/*"), *home.glob("features/*.states")])) == {0o600}
    assert {mode_of(home / "prepared"), mode_of(home / "features")} == {0o755 if is_chosen else 0o700}
    assert (mode_of(home), mode_of(home / "features" / "mine")) == (0o755, 0o644)  # a merged LoRA lies below the first


@pytest.mark.parametrize("url", ["s3://bucket/run", "file:///run", str(Path("gs://bucket/run"))])
@pytest.mark.parametrize(
    "name", ["output_dir", "data.cache_dir", "cache.dir", "hydra.run.dir", "XDG_CACHE_HOME", "BLOCKDRAFT_OUTPUT_ROOT"]
)
def test_a_url_is_no_place_to_write(name, url, chats, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name.isupper():
        monkeypatch.setenv(name, url)
    with pytest.raises(UserError, match=rf"{name.replace('hydra.run.', 'output_')} is the URL {url}, .* Give a folder"):
        runs.job("prepare", None, chats, *([] if name.isupper() else [f"{name}={url}"]))
    assert list(tmp_path.iterdir()) == []


def test_an_input_that_is_given_as_a_url_is_not_written_over(source, tmp_path):
    out = runs.job("prepare", tmp_path / "out", source, "data.preview=2")
    with pytest.raises(UserError, match="would write over"):
        runs.job("prepare", out, f"file://{out}/preview.jsonl")
