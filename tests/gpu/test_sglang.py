"""Train on states that SGLang captures, and measure the drafter in it."""

from tests.gpu.setting import DEVICE, MARKS, ON_GPU, needs
from tests.sglang import on_cpu

pytestmark = [*MARKS, needs("ray", "deepspeed", "hydra", "sglang")]


def test_a_drafter_learns_the_targets_answers(folder, monkeypatch, record_property):
    from tests.whole_job import assert_the_whole_job_works

    overrides = ["target.engine=sglang", "train.compile=true"]
    if not ON_GPU:
        # In bf16, SGLang's drafters call a kernel that gives NaN in Triton's interpreter.
        overrides = [*on_cpu.OVERRIDES, "cluster.dtype=float32"]
        for name, value in on_cpu.ENVIRONMENT.items():
            monkeypatch.setenv(name, value)
    record_property("accept_length", assert_the_whole_job_works(folder, f"cluster.device={DEVICE}", *overrides))
