"""Regenerate, train and measure with Ray and DeepSpeed, on a tiny target in Transformers."""

from tests.gpu.setting import DEVICE, MARKS, needs

pytestmark = [*MARKS, needs("ray", "deepspeed", "hydra")]


def test_a_drafter_learns_the_targets_answers(folder, record_property):
    from tests.whole_job import assert_the_whole_job_works

    length = assert_the_whole_job_works(folder, f"cluster.device={DEVICE}", "train.compile=true")
    record_property("accept_length", length)
