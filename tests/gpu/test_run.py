"""Short real runs on the GPU. Each is skipped where its packages are missing."""

import pytest
import torch

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("engine", ["transformers", "sglang"])
def test_a_drafter_learns_the_targets_answers(engine, tmp_path):
    for package in ("ray", "deepspeed", "hydra", engine):
        pytest.importorskip(package)
    from tests.whole_job import assert_the_whole_job_works

    assert_the_whole_job_works(tmp_path, f"target.engine={engine}", "cluster.device=cuda", "train.compile=true")
