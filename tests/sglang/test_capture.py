import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import torch
from torch.testing import assert_close

from actors.engines.protocol import EngineSetup
from actors.engines.sglang import description, switches
from actors.runtime.actor import Actor
from actors.runtime.hardware import Hardware
from actors.runtime.placement import reserve
from actors.runtime.pool import Pool, Supervision
from actors.runtime.resources import ResourceRequest
from actors.stream import submit_capture
from actors.target_worker import TargetWorker
from pipeline.errors import UserError
from pipeline.target.model import TargetModel
from pipeline.target.spec import read_target
from tests import runs, tiny
from tests.cropping import assert_cropped_captures_train_as_whole_ones
from tests.dying_engine import assert_survives_its_engine, processes_named
from tests.families import edit_config, save_family
from tests.sglang.on_cpu import OPTIONS, OVERRIDES
from tests.short_cache import AnswersWhileItCaptures
from tests.warm import engine_processes

pytestmark = pytest.mark.sglang
TAPS = (0, 2, 4)
SGLANG = description.ENGINE


def mixed_batch():
    random = np.random.default_rng(0)
    prefix = random.integers(0, 44, 64)
    samples = [random.integers(0, 44, n) for n in (5, 17, 9)] + [np.append(prefix, tail) for tail in ([1, 2], [3])]
    return tiny.whole_crops(*samples)


@contextmanager
def engine(target, actor_class=TargetWorker, tensor_parallel=1, warn=pytest.fail, check_capture=True, **options):
    setup = EngineSetup(target, "sglang", TAPS, tensor_parallel, {**OPTIONS, **options})
    with (
        reserve([ResourceRequest("capturers", 1, 0)], Hardware("cpu", "float32", 1), 20) as placements,
        Pool(
            placements["capturers"], Supervision(300, 1, warn), lambda place: Actor(place, actor_class, setup)
        ) as pool,
    ):
        if check_capture:
            pool.on_every_start(TargetWorker.check_capture)
        yield pool


def assert_equals_transformers(pool, target, row, tolerance=1e-4):
    call = submit_capture(pool, row)
    model = TargetModel(target, tiny.CPU, torch.float32)
    assert pool.result(call).finite
    solo = zip(*(model.capture(crop.input_ids, TAPS) for crop in row), strict=True)
    assert_close(ray.get(call.stored).tensors(), [torch.cat(parts) for parts in solo], atol=tolerance, rtol=1e-4)


def engines_actor():
    (actor,) = [one for one in runs.actors_of(psutil.Process(), "TargetWorker") if engine_processes(one)]
    return actor


def named_shared_memory(actor):
    """The files of this engine alone: other jobs come and go in /dev/shm."""
    mapped = (region.path for process in (actor, *actor.children(recursive=True)) for region in process.memory_maps())
    return {Path(path) for path in mapped if path.startswith("/dev/shm/") and not path.endswith("(deleted)")}


@pytest.mark.usefixtures("spawned_engines")
def test_chunked_prefill_on_two_ranks_and_an_engine_that_fails_while_it_is_idle(cluster):
    warnings = []
    with engine(tiny.spec(), tensor_parallel=2, warn=warnings.append, chunked_prefill_size=8) as pool:
        assert_equals_transformers(pool, tiny.spec(), mixed_batch())
        assert_cropped_captures_train_as_whole_ones(pool, tiny.target(), TAPS)
        actor = engines_actor()
        files = named_shared_memory(actor)
        descriptors = [os.readlink(file) for file in Path(f"/proc/{actor.pid}/fd").iterdir()]
        assert sum("blockdraft-capture" in name for name in descriptors) <= 6  # three buffers with their mappings
        children = actor.children(recursive=True)
        actor.send_signal(signal.SIGQUIT)  # as a scheduler does when it raises
        runs.wait_until(lambda: pool.wait([], 0.1) or warnings, 30)
    assert ["a process of SGLang failed" in warning for warning in warnings] == [True]
    runs.wait_until(lambda: not any(map(runs.alive, children)) and not any(map(Path.exists, files)), 30)


def test_a_scheduler_that_is_killed_during_a_capture_costs_only_time(cluster, chats, tmp_path):
    assert_survives_its_engine("SGLang", "sglang::scheduler", tmp_path, chats, *OVERRIDES)


def test_a_scheduler_that_raises_while_it_answers_gives_its_cause(cluster, chats, verified_blocks, tmp_path):
    failure = verified_blocks.with_name("failure")
    failure.write_text("CUDA out of memory. Tried to allocate 2.00 GiB")
    try:
        with pytest.raises(UserError, match=r"ran out of memory \(a process of SGLang .*Tried to allocate 2\.00 GiB"):
            runs.job("regenerate", tmp_path, chats, *OVERRIDES, runs.RESTARTS)
    finally:
        failure.unlink()


def test_qwen2_is_captured_and_a_short_cache_or_capture_is_an_error(cluster, tmp_path):
    target = read_target(str(save_family(tmp_path, "qwen2")))
    row = tiny.whole_crops(range(20))
    # The teacher check sends its probe twice, so it would trip over the prefix cache before this test does.
    options = {"disable_radix_cache": False, "max_total_tokens": 256}
    with engine(target, AnswersWhileItCaptures, check_capture=False, **options) as pool:
        assert_equals_transformers(pool, target, row)
        refusal = pool.result(pool.submit(AnswersWhileItCaptures.refusal_of, 300))
        assert "room for 250 tokens in a request, and a prompt with its answer may have 300" in refusal
        with pytest.raises(UserError, match="hidden states of 1 tokens for a sample of 20"):
            pool.result(submit_capture(pool, row))


DEEPSEEK = {"intermediate_size": 64, "moe_intermediate_size": 64, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}


@pytest.mark.parametrize(("family", "changes"), [("gpt_oss", {}), ("deepseek_v3", DEEPSEEK)])
def test_sinks_and_latent_attention_give_the_same_taps_in_tritons_interpreter(family, changes, cluster, tmp_path):
    target = read_target(str(save_family(tmp_path, family, **changes)))
    with engine(target, attention_backend="triton") as pool:
        assert_equals_transformers(pool, target, tiny.whole_crops(range(2, 30)), tolerance=5e-3)


class UnfixedWorker(TargetWorker):
    def __init__(self, *arguments):
        from actors.engines.sglang import description

        description.MODEL_PACKAGE = "unfixed_models"
        super().__init__(*arguments)


def test_gemma_3s_taps_survive_norms_that_work_in_place_and_are_refused_if_they_do_not(cluster, tmp_path):
    target = read_target(str(save_family(tmp_path, "gemma3_text", layer_types=["full_attention"] * 6)))
    with engine(target) as pool:
        assert_equals_transformers(pool, target, mixed_batch())
    with engine(target, UnfixedWorker) as pool, pytest.raises(UserError, match="gives for layer 0 is not that layer's"):
        pool.result(submit_capture(pool, mixed_batch()))


def test_an_engine_that_cannot_start_gives_its_first_cause_once(cluster, chats, tmp_path, capsys):
    # SGLang's Llama knows no other activation, which shows in the scheduler's process.
    target = edit_config(save_family(tmp_path / "target", "llama"), hidden_act="relu")
    with pytest.raises(
        UserError, match=r"SGLang could not start \(ValueError: Unsupported activation.*capturer-0\.log"
    ) as error:
        runs.job("train", tmp_path / "run", chats, f"target.path={target}", *OVERRIDES)
    assert "\n" not in str(error.value)
    assert "Restarting" not in capsys.readouterr().err
    assert "Scheduler hit an exception" in (tmp_path / "run" / "logs" / "capturer-0.log").read_text()


def test_train_gives_the_same_losses_and_times_the_commands_that_it_prints(cluster, chats, tmp_path):
    options = ("eval.prompts=2", "eval.every=3", "decode.batch_size=7", "train.row_tokens=500", "drafter.proposals=1")
    crowded = ("decode.concurrency=[2,300]", "decode.rounds=2", "target.options.max_total_tokens=1024")
    logged = ("target.options.log_level=info", "target.options.admin_api_key=s3cret-of-the-engine")
    theirs = runs.job("train", tmp_path / "transformers", chats, *options)
    ours = runs.job("train", tmp_path / "sglang", chats, *options, *logged, *OVERRIDES, *crowded)

    log = (ours / "logs" / "capturer-0.log").read_text()
    # Memory is set aside for the held-out answers' batch, then a micro-batch's samples, then each way of decoding.
    assert re.findall(r"max_running_requests=(\d+), ", log)[:4] == ["300", "5", "300", "300"]
    assert "admin_api_key" in log
    assert [file for file in ours.rglob("*") if file.is_file() and b"s3cret" in file.read_bytes()] == []

    scores = [[one["accept_length"] for one in tiny.read_lines(run / "eval/history.jsonl")] for run in (ours, theirs)]
    assert len(scores[0]) == 2
    assert scores[0] == pytest.approx(scores[1])
    runs.assert_same_run(ours, theirs, tolerance=1e-4)
    summary = json.loads((ours / "eval" / "summary.json").read_text())
    assert (summary["engine"], summary["identical_to_plain"]) == ("sglang", True)
    assert ([one["concurrency"] for one in summary["speed"]], summary["loads_not_run"]) == ([2], [300])
    rows = tiny.read_lines(ours / "eval" / "generations.jsonl")
    room = 1024 / np.mean([len(row["input_ids"] + row["output_ids"]) for row in rows])
    assert summary["most_running"] == pytest.approx(room, rel=0.1)
    assert summary["speedup"] == pytest.approx(summary["tokens_per_second"] / summary["plain_tokens_per_second"])
    texts = [[row["text"] for row in tiny.read_lines(run / "eval" / "generations.jsonl")] for run in (ours, theirs)]
    assert texts[0] == texts[1]

    # Its lookup needs kernels that have no build for a CPU.
    failure, crowding = summary["not_timed"]
    assert "lookup failed. SGLang could not start (ModuleNotFoundError: No module named 'sgl_kernel')" in failure
    assert "and not for 300" in crowding
    commands = {one["arm"]["kind"]: one["command"] for one in summary["tried"]}
    first, lookup, *later = re.findall(r"^Starting (.*launch_server.*)", log, re.MULTILINE)
    assert [first, *later] == [commands[kind] for kind in ("drafter", "plain", "drafter")]
    assert "NGRAM" in lookup
    assert "--max-running-requests 300 " in first
    assert first in (ours / "draft" / "README.md").read_text()
    # Two prompts are sent again and again. They share the template's beginning, and no more is ever cached.
    shared = [one == other for one, other in zip(*(row["input_ids"] for row in rows), strict=False)].index(False)
    timing = log[log.index(f"Starting {first}") :]
    prefills = re.findall(r"#new-seq: (\d+), #new-token: \d+, #cached-token: (\d+)", timing)
    assert len(prefills) > 10
    assert all(int(cached) <= int(requests) * shared for requests, cached in prefills)
    assert not processes_named("sglang::")


def test_the_plugin_does_nothing_in_other_processes():
    code = "import sys; from actors.engines.sglang.plugin import install; install(); assert 'sglang' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_missing_plugin_and_an_older_version_are_refused_and_a_newer_one_gets_a_warning(monkeypatch):
    SGLANG.check_installation(for_capture=True)
    monkeypatch.setenv("SGLANG_PLUGINS", "another")
    with pytest.raises(UserError, match="Add blockdraft_capture"):
        SGLANG.check_installation(for_capture=True)
    monkeypatch.setattr(description, "PLUGIN", "not_installed")
    with pytest.raises(UserError, match="cannot find blockdraft's capture plugin"):
        SGLANG.check_installation(for_capture=True)
    monkeypatch.setattr(SGLANG, "tested_version", "0.9")
    assert "tested with 0.9. Its captures must still pass" in SGLANG.check_installation(for_capture=False)
    monkeypatch.setattr(SGLANG, "tested_version", "99.0")
    with pytest.raises(UserError, match=r"tested with 99\.0\. Run pip install sglang==99\.0"):
        SGLANG.check_installation(for_capture=False)


def test_sglang_is_asked_how_it_taps_before_anything_starts():
    def check(architecture, kind):
        target = replace(tiny.spec(), architecture=architecture)
        SGLANG.check_target(target, tiny.make_config(kind))
        return SGLANG.capture_algorithm(target, tiny.make_config(kind))

    assert check("MistralForCausalLM", "dspark") == "DFLASH"  # it inherits Llama's switch
    assert check("DeepseekV4ForCausalLM", "dfly") == "DSPARK"
    with pytest.raises(UserError, match=r"only for its DSPARK worker.* drafter=dspark"):
        check("DeepseekV4ForCausalLM", "dflash")
    with pytest.raises(UserError, match=r"Gemma2ForCausalLM has no switch.* target\.engine=transformers"):
        check("Gemma2ForCausalLM", "dflash")
    assert not any("DFLASH" in switches.switches_of(name) for name in description.TAPPED_BY_OUR_PACKAGE)
