"""`make test-gpu` without a GPU: its shapes, its runner, and its cheaper parts."""

import json
import os
import subprocess
import sys
from importlib.metadata import version

import psutil
import pytest
import torch

from pipeline.attention.dense import dense_mask
from tests import runs, tiny
from tests.configs import save_config
from tests.gpu import setting
from tests.gpu.flops import attention_flops, product_flops
from tests.gpu.references import assert_within_rounding
from tests.gpu.report import Report, summary
from tests.gpu.runner import run_part
from tests.gpu.setting import QWEN3_8B, TINY

TROUBLED = """
import os, pathlib, signal, subprocess, time
import pytest

pytestmark = pytest.mark.gpu

def test_fails(record_property):
    record_property("error", 3)
    os.environ["SPOILT"] = "1"
    raise RuntimeError("an illegal memory access")

def test_has_a_new_process():
    assert "SPOILT" not in os.environ

def test_crashes():
    os.kill(os.getpid(), signal.SIGKILL)

def test_skips():
    pytest.skip("not installed: ray")

def test_hangs():
    child = subprocess.Popen(["sleep", "300"], start_new_session=True)
    pathlib.Path(__file__).with_name("child").write_text(str(child.pid))
    time.sleep(300)

def test_comes_too_late():
    raise AssertionError
"""


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dfly", "dspark"])
def test_the_shapes_are_the_recipes(kind, tmp_path):
    settings = runs.settings(f"experiment=qwen3_8b_{kind}")
    train = settings.train
    assert settings.drafter.given() == {"kind": kind, **QWEN3_8B.drafter, **QWEN3_8B.by_kind.get(kind, {})}
    assert (train.narrow_correction, train.head_coverage, train.activation_checkpointing) == (False, None, False)
    assert train.compile
    assert (train.learning_rate, train.betas, train.clip) == (setting.LEARNING_RATE, setting.BETAS, setting.CLIP)
    assert settings.schedule == setting.SCHEDULE
    assert (settings.data.max_length, train.anchors) == (QWEN3_8B.max_length, QWEN3_8B.anchors)
    batch = QWEN3_8B.micro_batch()
    assert (len(batch.input_ids), len(batch.anchors)) == (train.row_tokens, train.row_blocks)
    published = json.loads((save_config("qwen3-8b", tmp_path) / "config.json").read_text())
    assert {"num_hidden_layers": QWEN3_8B.depth, **QWEN3_8B.sizes}.items() <= published.items()


@pytest.mark.gpu_dry
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_the_mfu_counts_the_products_that_a_step_makes(kind):
    from tests.gpu_dry.trace import meta_as_gpu, meta_model, trace_step

    batch = QWEN3_8B.micro_batch()
    with meta_as_gpu():
        model = meta_model(QWEN3_8B.config(kind, layers=1), runs.settings())
        traced = trace_step(model, batch, setting.BOTH_STAGES).product_flops
    assert 0.99 * traced < product_flops(model.drafter, batch) <= traced


def test_the_mfu_counts_the_pairs_that_attention_sees():
    config = TINY.config("dflash2")
    batch = TINY.micro_batch()
    pairs = sum(int(dense_mask(rule, batch, config.block_size, tiny.CPU).sum()) for rule in config.rules)
    assert attention_flops(config, batch) == 12 * pairs * config.num_attention_heads * config.head_dim


@pytest.mark.parametrize("wrong", [1.1, float("nan")])
def test_one_wrong_number_misses_the_bar(wrong):
    exact = torch.ones(10_000)
    ours = exact.index_fill(0, torch.tensor(7), wrong).bfloat16()
    with pytest.raises(AssertionError, match="beyond rounding"):
        assert_within_rounding({"x": ours}, {"x": exact.bfloat16()}, {"x": exact}, lambda *_: None)


@pytest.mark.gpu_dry
def test_nothing_that_goes_wrong_stops_what_follows(tmp_path):
    sources = {
        "troubled": TROUBLED,
        "broken": "import a_missing_package",
        "dead": "import os; os._exit(3)",
        "sound": "import pytest\n@pytest.mark.gpu\ndef test_sum(): assert 1 + 1 == 2",
    }
    reports = {part: Report(tmp_path / "report.json", part) for part in sources}
    for part, report in reports.items():
        (tmp_path / f"test_{part}.py").write_text(sources[part])
        report.begin({})
        run_part(tmp_path / f"test_{part}.py", report, limit=12)

    outcomes = {
        part: {name: one["outcome"] for name, one in report.checks().items()} for part, report in reports.items()
    }
    assert outcomes == {
        "troubled": {
            "fails": "failed",
            "has_a_new_process": "passed",
            "crashes": "crashed",
            "skips": "skipped",
            "hangs": "timed out",
            "comes_too_late": "not run",
        },
        "broken": {"imports": "failed"},
        "dead": {"outside any check": "crashed"},
        "sound": {"sum": "passed"},
    }
    troubled = reports["troubled"]
    assert troubled.checks()["fails"]["figures"] == {"error": 3}
    assert "fails: failed: RuntimeError: an illegal memory access" in summary(troubled)
    assert "skips: skipped: not installed: ray" in summary(troubled)
    assert "a_missing_package" in summary(reports["broken"])
    assert "in test_hangs" in troubled.log.read_text()
    child = int((tmp_path / "child").read_text())
    assert not (psutil.pid_exists(child) and runs.alive(psutil.Process(child)))


def rehearse(folder, *words, **environment):
    command = ["make", "test-gpu", f"PYTHON={sys.executable}", *words]
    environment = {**os.environ, "OUT": str(folder), **environment}
    return subprocess.run(command, cwd=tiny.ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.gpu_dry
def test_runs_on_a_cpu_add_to_one_report(tmp_path):
    late = rehearse(tmp_path, "DEVICE=cpu", "PARTS=job bench", "LIMIT=0.1")
    assert late.returncode != 0
    assert "Failed: job bench." in late.stderr

    # Compiling for a CPU would take minutes.
    done = rehearse(tmp_path, "DEVICE=cpu", "PARTS=train layers bench", TORCH_COMPILE_DISABLE="1")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "rehearsal-cpu.json").read_text())
    outcomes = {part: {check["outcome"] for check in entry["checks"].values()} for part, entry in report.items()}
    assert outcomes == {"job": {"timed out"}, "bench": {"passed"}, "train": {"passed"}, "layers": {"passed"}}
    assert report["train"]["machine"]["torch"] == version("torch")
    assert len(report["train"]["checks"]["twenty_steps[dfly]"]["figures"]["steps"]) == 20


@pytest.mark.gpu_dry
def test_without_a_gpu_it_says_so(tmp_path):
    refused = rehearse(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert refused.returncode != 0
    assert refused.stderr.startswith("torch sees no GPU. `make test-gpu DEVICE=cpu`")
    assert not any(tmp_path.iterdir())
