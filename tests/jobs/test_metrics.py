import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from jobs.reporting.console import counted
from jobs.reporting.metrics import StepLog, StepMetrics
from jobs.reporting.summary import time_spent

FORMATS = Path(__file__).parents[1] / "formats"
SKIPPED = StepMetrics(
    step=1,
    stage="lk",
    skipped=True,
    learning_rate=0.1,
    tokens=50,
    tokens_per_second=5.0,
    seconds=10.0,
    trainer_wait=0.0,
    capturer_wait=0.0,
    cached_share=0.0,
)


@pytest.mark.parametrize(
    ("trainer_wait", "capturer_wait", "side"),
    [(6.0, 1.0, "capture"), (0.5, 7.0, "training"), (0.2, 0.5, "neither"), (4.8, 4.9, "neither")],
)
def test_the_side_that_is_waited_for_needs_more_gpus(trainer_wait, capturer_wait, side):
    steps = [replace(SKIPPED, trainer_wait=trainer_wait, capturer_wait=capturer_wait)] * 3
    spent = time_spent(steps, on_gpus=True, is_cached=False)
    assert spent.bottleneck == side
    assert ("needs more GPUs" in spent.verdict) == (side != "neither")
    assert spent.trainer_wait_share == pytest.approx(trainer_wait / 10)
    assert ("cache.budget_gb" in spent.verdict) == (side == "capture")
    assert not re.search("GPU|cache", time_spent(steps, on_gpus=False, is_cached=True).verdict)


def test_a_skipped_step_logs_a_null_loss_and_each_term_is_a_key():
    line = SKIPPED.as_line()
    assert line["loss"] is None
    assert not line.keys() & {"terms", "gradient_norm", "expected_accept_length", "acceptance_by_position"}
    assert replace(SKIPPED, terms={"loss_kl": 0.5}).as_line() == {**line, "loss_kl": 0.5}


@pytest.mark.parametrize("stored", ["1/folders/train", "2"])
def test_a_released_log_is_wound_back_to_its_own_whole_lines(stored, tmp_path):
    lines = (FORMATS / stored / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    wrong = [{**json.loads(lines[0]), "seconds": value} for value in ("1", None, float("nan"), float("inf"))]
    damaged = b"".join(json.dumps(value).encode() + b"\n" for value in (*wrong, None, [], {})) + b"\xff\n"
    log = StepLog(tmp_path / "metrics.jsonl", StepMetrics)
    log.path.write_bytes(b"".join(lines) + damaged + b'{"step": 2, "sta')
    assert (len(log.read()), log.damaged_lines()) == (len(lines), 8)
    log.rewind(2)
    assert log.path.read_bytes() == b"".join(lines[:2])


def test_one_thing_is_counted_in_the_singular():
    assert [counted(count, "line") for count in (0, 1, 1200)] == ["0 lines", "1 line", "1,200 lines"]
