import json
from dataclasses import replace

import pytest
from torch.testing import assert_close

from jobs.migrations.checkpoints import checkpoints_in
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.errors import UserError
from pipeline.serving.folder import read_drafter
from pipeline.training.checkpoint import Checkpoints
from tests import runs, tiny

STORED = tiny.ROOT / "tests" / "formats" / "1"


def write(checkpoints, *steps):
    stored = checkpoints_in(STORED).open(4)
    for step in steps:
        checkpoints.write(replace(stored.state, step=step), stored.weights(), stored.optimizer())


def test_a_checkpoint_and_an_export_of_format_1_still_open(tmp_path):
    checkpoint = checkpoints_in(STORED).open(4)
    runs.job("export", tmp_path, None, f"checkpoint={checkpoint.folder}", "target.path=null")
    assert_close(read_drafter(str(tmp_path), tiny.spec()).state_dict(), checkpoint.weights(), atol=0, rtol=0)
    drafter = read_drafter(str(STORED / "draft"), tiny.spec())
    (generation,) = tiny.decoder().decode([Request(tiny.prompts()[0])], DecodeOptions(16), drafter)
    assert [one.proposed for one in generation.rounds] == json.loads((STORED / "proposals.json").read_text())


def test_pruning_spares_the_best_the_one_in_use_and_the_users_files(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    write(checkpoints, 1, 2, 3, 4, 5, 6)
    (checkpoints.folder(1) / "notes.txt").write_text("mine")
    (tmp_path / "step-00000000").mkdir()
    checkpoints.mark_best(2)
    checkpoints.prune(6, keep=2, protected=[3])
    assert checkpoints.steps() == [2, 3, 5, 6]
    assert [file.name for file in checkpoints.folder(1).iterdir()] == ["notes.txt"]
    assert (tmp_path / "step-00000000").exists()


def test_a_damaged_later_checkpoint_never_displaces_the_last_good_one(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    warnings = []
    write(checkpoints, 2, 9)
    (checkpoints.folder(9) / "state.json").write_text("{")
    assert checkpoints.latest(warnings.append).state.step == 2
    assert "step-00000009 is damaged" in warnings[0]
    write(checkpoints, 4)
    checkpoints.prune(4, keep=1)
    assert checkpoints.latest(warnings.append).state.step == 4
    (checkpoints.folder(4) / "weights.safetensors").unlink()
    with pytest.raises(UserError, match="Every checkpoint"):
        checkpoints.latest(warnings.append)
    write(checkpoints, 9)
    assert checkpoints.latest(pytest.fail).state.step == 9


def test_a_newer_format_is_refused_and_not_skipped(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    write(checkpoints, 1, 2)
    (checkpoints.folder(2) / "state.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="newer blockdraft"):
        checkpoints.latest(pytest.fail)


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    write(checkpoints, 1)
    with (
        pytest.raises(UserError, match=r"step 2 could not be written .* Free some disk space"),
        runs.writes_fail_past(80_000),
    ):
        write(checkpoints, 2)
    assert checkpoints.latest(pytest.fail).state.step == 1
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000001"]
