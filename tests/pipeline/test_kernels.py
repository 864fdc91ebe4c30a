"""The Triton kernels in its interpreter. Triton reads that switch once, so they run in a process of their own."""

import os
import subprocess
import sys

from pipeline.losses.terms import TERMS, Objective
from tests import tiny
from tests.heads import assert_same_as_dense, tv_gradient_error


def interpreted():
    from pipeline.losses import kernels

    for term in TERMS:
        assert_same_as_dense(Objective({term: 1.0}), 301, kernels.TritonPasses)
    for vocab in (7, kernels.BLOCK, 2 * kernels.BLOCK + 33):
        assert_same_as_dense(Objective(dict.fromkeys(TERMS, 0.5), "decay"), vocab, kernels.TritonPasses)
    assert tv_gradient_error(kernels.TritonPasses) < 0.01


def test_the_interpreted_kernels_equal_the_dense_head(tmp_path):
    code = "from tests.pipeline.test_kernels import interpreted; interpreted()"
    environment = {**os.environ, "TRITON_INTERPRET": "1", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=tiny.ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
