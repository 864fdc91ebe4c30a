"""Train on states that vLLM captures, and measure the drafter in it."""

from tests.gpu.setting import DEVICE, MARKS, ON_GPU, needs
from tests.vllm import on_cpu

pytestmark = [*MARKS, needs("ray", "deepspeed", "hydra", "vllm")]


def test_a_drafter_learns_the_targets_answers(folder, monkeypatch, record_property):
    from tests.whole_job import assert_the_whole_job_works

    overrides = ["target.engine=vllm", "train.compile=true"]
    if not ON_GPU:
        overrides = on_cpu.OVERRIDES
        for name, value in on_cpu.ENVIRONMENT.items():
            monkeypatch.setenv(name, value)
    record_property("accept_length", assert_the_whole_job_works(folder, f"cluster.device={DEVICE}", *overrides))
