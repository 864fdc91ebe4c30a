"""The Triton kernels without a GPU. Triton reads its interpreter switch once, so each half has its own process."""

import os
import subprocess
import sys

import pytest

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


def compiled_for_sm_90():
    import triton
    from triton.backends.compiler import GPUTarget

    from pipeline.losses import kernels

    sizes = {"vocab": 151_936, "block": kernels.BLOCK}
    for kernel in (kernels.normaliser_kernel, kernels.statistics_kernel, kernels.gradient_kernel):
        for logits in ("*bf16", "*fp32"):
            types = {"logits": logits, "teacher": logits, "teacher_of": "*i64", "labels": "*i64"}
            signature = {name: "constexpr" if name in sizes else types.get(name, "*fp32") for name in kernel.arg_names}
            source = triton.compiler.ASTSource(kernel, signature, sizes)
            compiled = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": kernels.WARPS})
            assert compiled.asm["cubin"]
            assert "sm_90" in compiled.asm["ptx"]


@pytest.mark.parametrize("check", [interpreted, compiled_for_sm_90])
def test_kernels(check, tmp_path):
    code = f"from tests.pipeline.test_kernels import {check.__name__} as check; check()"
    environment = {**os.environ, "TRITON_INTERPRET": str(int(check is interpreted)), "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=tiny.ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
