import pytest

from jobs.reporting.metrics import time_spent


@pytest.mark.parametrize(
    ("trainer_wait", "capturer_wait", "side"),
    [(6.0, 1.0, "capture"), (0.5, 7.0, "training"), (0.2, 0.5, "neither"), (4.8, 4.9, "neither")],
)
def test_the_side_that_is_waited_for_needs_more_gpus(trainer_wait, capturer_wait, side):
    spent = time_spent([{"seconds": 10.0, "trainer_wait": trainer_wait, "capturer_wait": capturer_wait}] * 3, True)
    assert spent["bottleneck"] == side
    assert ("needs more GPUs" in spent["verdict"]) == (side != "neither")
    assert spent["trainer_wait_share"] == pytest.approx(trainer_wait / 10)


def test_a_cpu_run_is_not_told_to_add_gpus():
    for waits in ((6.0, 1.0), (1.0, 6.0)):
        step = dict(zip(("seconds", "trainer_wait", "capturer_wait"), (10.0, *waits), strict=True))
        assert "GPU" not in time_spent([step], on_gpus=False)["verdict"]
