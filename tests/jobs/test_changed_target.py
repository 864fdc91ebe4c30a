"""Whoever loads the target, on whichever node and however late, gets the files that the job began with or stops."""

import json
import shutil

import psutil
import pytest
import torch

from jobs.training.loop import Loop
from pipeline.errors import UserError
from pipeline.target.model import TargetModel
from pipeline.target.spec import read_target
from pipeline.target.vocabulary import load_vocabulary
from tests import runs, tiny
from tests.tiny import retrained


@pytest.mark.parametrize("load", [TargetModel, load_vocabulary])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_file_that_has_changed_is_named(name, load, model):
    target = read_target(str(model))
    if name == "model.safetensors":
        retrained(model)
    else:
        (model / name).write_text((model / name).read_text() + "\n")
    with pytest.raises(UserError, match=f"not the one that this job began with: {name} changed"):
        load(target, tiny.CPU, torch.float32)


def test_weights_that_are_written_over_do_not_reach_a_model_that_is_loaded(model):
    loaded = TargetModel(read_target(str(model)), tiny.CPU, torch.float32)
    ids = torch.arange(9).numpy()
    with (model / "model.safetensors").open("r+b") as file:
        file.seek(-(size := 100_000), 2)
        file.write(bytes(size))
    torch.testing.assert_close(loaded.capture(ids, (1,)), tiny.target().capture(ids, (1,)))


def test_the_fingerprint_covers_a_targets_own_code(model):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, "auto_map": {"AutoModel": "own.Model"}}))
    fingerprints = set()
    for scale in (1, 2):
        (model / "own.py").write_text(f"SCALE = {scale}")
        fingerprints.add(read_target(str(model)).fingerprint)
    assert len(fingerprints) == 2


@pytest.mark.system
def test_a_restarted_capturer_stops_the_run_and_leaves_the_feature_cache_true(
    model, cluster, chats, tmp_path, monkeypatch
):
    options = (f"target.path={model}", "train.steps=20", "cache.budget_gb=1", f"cache.dir={tmp_path / 'features'}")
    step = Loop._step

    def replace_and_step(*arguments):
        monkeypatch.setattr(Loop, "_step", step)
        retrained(model)
        runs.kill_all(runs.actors_of(psutil.Process(), "TargetWorker"))
        return step(*arguments)

    monkeypatch.setattr(Loop, "_step", replace_and_step)
    with pytest.raises(UserError, match=r"model\.safetensors changed"):
        runs.job("train", tmp_path / "run", chats, *options, runs.RESTARTS)
    shutil.copy(tiny.TARGET / "model.safetensors", model)
    runs.job("train", tmp_path / "run", chats, *options)
    runs.assert_same_run(tmp_path / "run", runs.job("train", tmp_path / "uncached", chats, "train.steps=20"))
