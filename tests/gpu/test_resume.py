"""A real `train` is killed outright, and the same command ends as an unbroken run does."""

import pytest

from tests import tiny
from tests.gpu.references import ROUNDING
from tests.gpu.setting import DEVICE, MARKS, ON_GPU, needs

pytestmark = [*MARKS, needs("ray", "deepspeed", "hydra")]
STEPS = 400 if ON_GPU else 60  # enough that the kill comes before the end
EVERY = 10
# A GPU adds some gradients in no fixed order, so a weight may round the other way. A CPU gives the same bits.
TOLERANCE = 2 * ROUNDING if ON_GPU else 0.0


def test_a_killed_run_ends_with_the_unbroken_runs_losses(chats, folder, record_property):
    from tests import runs
    from tests.whole_job import save_wide_target

    target = save_wide_target(folder / "target")
    given = [f"target.path={target}", f"cluster.device={DEVICE}", "cluster.dtype=bfloat16", "cluster.timeout=240"]
    given += [f"train.steps={STEPS}", f"train.checkpoint_every={EVERY}"]
    log = folder / "train.log"
    broken = folder / "broken"
    unbroken = folder / "unbroken"

    def started(run):
        command = runs.command_line("train", run, chats, *given)
        return runs.background(command, log, TORCHINDUCTOR_CACHE_DIR=str(folder / "inductor"))

    def is_past_a_checkpoint():
        return any(broken.glob("checkpoints/step-*")) and runs.steps_logged(broken) >= EVERY + 2

    with started(broken) as job:  # leaving the block kills the job and all of its actors
        runs.wait_until(is_past_a_checkpoint, seconds=300, process=job)
    job.wait()
    killed_at = runs.steps_logged(broken)
    record_property("killed_at_step", killed_at)
    assert killed_at < STEPS
    kept = (broken / "metrics.jsonl").read_bytes().splitlines()[:EVERY]
    for run in (broken, unbroken):
        with started(run) as job:
            assert job.wait() == 0, f"train failed: {log.read_text()[-500:]}"

    # These rows hold times, so a run that began again would have written others.
    assert (broken / "metrics.jsonl").read_bytes().splitlines()[:EVERY] == kept
    exact = ("step", "stage", "tokens", "learning_rate", "skipped")
    assert runs.metrics(broken, *exact) == runs.metrics(unbroken, *exact)
    ours, theirs = ([row["loss"] for row in tiny.read_lines(run / "metrics.jsonl")] for run in (broken, unbroken))
    record_property("losses", {"resumed": ours, "unbroken": theirs})
    assert len(ours) == STEPS
    assert ours == pytest.approx(theirs, rel=TOLERANCE, abs=0)
