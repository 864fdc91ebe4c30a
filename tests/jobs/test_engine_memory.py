"""Each engine's budget: in a plan, at a start, and in the launch command. tests/sglang holds it against SGLang."""

import json
import shlex
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch

from actors.engines.protocol import EngineSetup
from actors.engines.registry import ENGINES, serve_commands
from actors.runtime.hardware import Hardware
from actors.target_worker import TargetWorker
from jobs.planning.machine import Card, Machine
from jobs.planning.memory import Footprint
from jobs.reporting.card import card_text, with_runs_budget
from jobs.resolving.job import DataSize, resolve
from pipeline.attention import cache
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.errors import UserError
from pipeline.serving.pair import Pair
from pipeline.target.config import read_config
from pipeline.target.size import target_size
from pipeline.target.spec import describe
from tests import runs, tiny
from tests.engine_configs import save_kind

MEMORY = {"h100": 85.0e9, "h200": 150.0e9, "rtx4090": 25.2e9, "cpu": 16e9}
RECIPE = ("target.engine=sglang", "drafter.layers=5", "drafter.proposals=7", "regenerate.batch_size=256")


@pytest.fixture
def footprint(tmp_path):
    def make(name, card, gpus, *overrides, longest=4096, **changes):
        config = read_config(save_kind(name, tmp_path, **changes), False)
        target = describe(config, str(tmp_path))
        job = resolve(runs.settings(*RECIPE, *overrides), target, DataSize(10_000, longest), gpus)
        machine = Machine(Card(card, MEMORY[card], 1e15, 1e12), gpus)
        return Footprint(job, target_size(target, config, tmp_path), machine, sample_tokens=1000)

    return make


def flag(command, name):
    words = shlex.split(command)
    return words[words.index(name) + 1]


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_the_cache_beside_a_trainer_is_sized_for_the_longest_sample(engine, footprint):
    memory = footprint("dense", "h200", 1, f"target.engine={engine}", longest=65_536)
    arguments = memory.engine_arguments["capture"]
    tokens = arguments.get("max_total_tokens") or arguments["kv_cache_memory_bytes"] / (32 * 2 * 8 * 128 * 2)
    assert 65_536 < tokens < 2 * 65_536
    assert "a sample of 65," in footprint("dense", "rtx4090", 8, f"target.engine={engine}", longest=65_536).obstacle


def test_a_hybrid_gets_a_state_for_each_request_that_is_planned(footprint):
    memory = footprint("hybrid-with-tower", "h100", 8)
    answering, serving = memory.engine_arguments["answer"], memory.engine_arguments["serve"]
    assert answering["disable_radix_cache"]
    assert 40 < memory.answered_at_once <= answering["max_mamba_cache_size"]
    assert 1 <= memory.most_served <= serving["max_mamba_cache_size"] / 5 < 8
    assert footprint("hybrid-with-tower", "h100", 8, "target.tensor_parallel=2").most_served > 16


def test_a_small_card_is_given_a_share_that_holds_the_drafter_too(footprint):
    memory = footprint("dense", "rtx4090", 8)
    command = memory.launch("/draft")
    weights = memory.size.weight_bytes + 2 * memory.drafter.parameters
    assert memory.engine_fits
    assert float(flag(command, "--mem-fraction-static")) * MEMORY["rtx4090"] > weights + 4096 * 131_072
    assert "--context-length" not in command
    assert "--max-total-tokens" not in command
    assert footprint("dense", "rtx4090", 8, "drafter.layers=12").obstacle.startswith("With the drafter, SGLang needs")


def test_vllm_beside_a_trainer_gets_more_than_its_weights_and_serves_as_long_a_context_as_fits(footprint):
    memory = footprint("experts", "h200", 1, "target.engine=vllm", "plan.serve_with=vllm", "drafter=dflash2")
    taken = memory.engine_arguments["capture"]["gpu_memory_utilization"] * MEMORY["h200"]
    assert memory.obstacle is None
    assert memory.size.weight_bytes < taken < MEMORY["h200"] - memory.trainer_bytes
    command = memory.launch("/draft")
    assert (flag(command, "--max-model-len"), flag(command, "--gpu-memory-utilization")) == ("-1", "0.92")


def test_the_users_options_win_and_are_counted(footprint):
    usual = footprint("dense", "rtx4090", 8)
    halved = footprint("dense", "rtx4090", 8, "target.options.kv_cache_dtype=fp8_e4m3", "target.options.api_key=k3y")
    assert halved.answered_at_once == pytest.approx(2 * usual.answered_at_once, abs=2)
    assert flag(halved.launch("/draft"), "--kv-cache-dtype") == "fp8_e4m3"
    assert flag(halved.launch("/draft"), "--dtype") == "bfloat16"
    assert "--device cpu" not in halved.launch("/draft")
    assert "k3y" not in halved.launch("/draft")
    assert footprint("dense", "h100", 8, "target.options.max_running_requests=3").most_served == 3
    assert not footprint("dense", "h100", 8, "target.options.mem_fraction_static=0.2").engine_fits
    assert "target.options leave" in footprint("dense", "h100", 8, "target.options.context_length=2048").obstacle


@pytest.mark.parametrize(
    ("engine", "option"),
    [("sglang", "mem_fraction_static=90"), ("sglang", "chunked_prefill_size=4k"), ("vllm", "gpu_memory_utilization=0")],
)
def test_an_option_that_is_counted_must_be_a_number_that_the_engine_takes(engine, option, footprint):
    memory = footprint("dense", "h100", 8, f"target.engine={engine}", f"target.options.{option}")
    with pytest.raises(UserError, match=f"{option.partition('=')[0]} is .* a plain number"):
        memory.launch("/draft")


def test_a_batch_larger_than_sglang_can_run_takes_no_memory(footprint):
    assert footprint("dense", "rtx4090", 8, "regenerate.batch_size=10000").engine_fits


def test_vllm_gets_a_pass_that_holds_a_whole_video(footprint):
    memory = footprint("hybrid-with-tower", "h200", 1, "target.engine=vllm", "target.options.cpu_offload_gb=null")
    assert min(one["max_num_batched_tokens"] for one in memory.engine_arguments.values()) > 2496  # as of a Gemma 4


def test_the_engine_that_will_serve_must_have_room_too(footprint):
    options = ("target.engine=vllm", "target.options.quantization=fp8", "drafter.layers=12")
    assert footprint("dense", "rtx4090", 8, *options, "plan.serve_with=vllm").engine_fits
    assert "SGLang needs" in footprint("dense", "rtx4090", 8, *options, "plan.serve_with=sglang").obstacle


@pytest.mark.parametrize(
    ("name", "ways", "overrides", "changes", "said"),
    [
        ("dense", 3, (), {}, "target's 32 attention heads cannot be shared evenly between 3 GPUs. Set it to 1 or 2 or"),
        ("hybrid-with-tower", 3, (), {}, "16 key heads of linear attention"),
        ("dense", 4, (), {"num_attention_heads": 24, "num_key_value_heads": 6, "hidden_size": 3072}, "6 key and value"),
        ("blocks", 8, (), {}, "9,728 channels in an MLP, quantised in blocks of 128,"),
        ("experts", 4, (), {"moe_intermediate_size": 510}, "510 channels in an expert"),
        ("dense", 8, ("drafter.num_attention_heads=12", "drafter.num_key_value_heads=4"), {}, "drafter's 12 attention"),
    ],
)
def test_a_split_that_does_not_come_out_even_is_the_obstacle(name, ways, overrides, changes, said, footprint):
    assert said in footprint(name, "h100", 16, f"target.tensor_parallel={ways}", *overrides, **changes).obstacle


def test_whole_experts_and_repeated_keys_need_not_come_out_even(footprint):
    options = ("target.tensor_parallel=4", "target.options.ep_size=4")
    memory = footprint("experts", "h100", 16, *options, moe_intermediate_size=510)
    assert (memory.engine_fits, flag(memory.launch("/draft"), "--ep-size")) == (True, "4")


@pytest.mark.parametrize("command", ["train", "regenerate", "eval"])
def test_each_command_refuses_such_a_split_before_it_starts_anything(command, chats, tmp_path, monkeypatch):
    monkeypatch.setattr(ENGINES["sglang"], "check_installation", lambda for_capture: None)
    draft = [f"draft={tiny.GOLDEN / 'drafts/dflash'}", f"target.path={tiny.TARGET}"] if command == "eval" else []
    with pytest.raises(UserError, match="attention heads cannot be shared evenly between 3 GPUs"):
        runs.job(command, tmp_path, chats, "target.engine=sglang", "target.tensor_parallel=3", *draft)
    assert not (tmp_path / "logs").exists()


def worker_of(memory, monkeypatch):
    card = SimpleNamespace(name="NVIDIA GeForce RTX 4090", total_memory=memory.machine.card.memory)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    asked = memory.demands["serve"]
    sizes = {"decode_requests": asked.requests, "longest": asked.longest, "size": memory.size}
    worker = TargetWorker.__new__(TargetWorker)  # which needs no tokenizer for this
    worker._setup = EngineSetup(memory.target, "sglang", drafter=asked.drafter, **sizes)
    worker._hardware = Hardware("cuda", "bfloat16", 1)
    return worker


def test_a_run_gives_its_commands_the_budget_that_was_planned_and_an_export_keeps_it(footprint, tmp_path, monkeypatch):
    memory = footprint("dense", "rtx4090", 8)
    budget = worker_of(memory, monkeypatch).serving_budget(memory.job.identity.drafter)
    (tmp_path / "summary.json").write_text(json.dumps({"serving": asdict(budget)}))
    plain = Pair.of_target(memory.job.identity.drafter, memory.target)
    pair = with_runs_budget(plain, tmp_path)
    assert serve_commands(pair, "/draft")["SGLang"] == memory.launch("/draft")
    assert "set for this card: NVIDIA GeForce RTX 4090 with 25.2 GB" in card_text(pair, "/draft", None)
    assert with_runs_budget(replace(plain, tensor_parallel=2), tmp_path).budget is None


def test_train_learns_at_its_start_that_the_drafter_could_not_be_measured(footprint, monkeypatch):
    worker_of(footprint("dense", "rtx4090", 8), monkeypatch).check_serving()
    with pytest.raises(UserError, match=r"could not be measured\. With the drafter, SGLang needs"):
        worker_of(footprint("dense", "rtx4090", 8, "drafter.layers=12"), monkeypatch).check_serving()


def test_our_decoders_batch_is_counted_by_its_longest_request(footprint, monkeypatch):
    caches = []
    start = cache.KVCache.__init__
    monkeypatch.setattr(cache.KVCache, "__init__", lambda self, *sizes: caches.append(self) or start(self, *sizes))
    tiny.decoder().decode([Request([5] * length) for length in (400, *[3] * 63)], DecodeOptions(4, batch_size=64))
    held = max(sum(layer.nbytes for layer in one._layers.values()) for one in caches)

    settings = runs.settings("regenerate.batch_size=64")
    job = resolve(settings, tiny.spec(), DataSize(100, 404), gpus=0)
    size = target_size(tiny.spec(), read_config(tiny.spec().folder(), False), tiny.spec().folder())
    memory = Footprint(job, size, Machine(Card("cpu", 16e9, 1e11, 1e10), 0), sample_tokens=14)
    assert held < memory.budgets["answer"].least_bytes < 2 * held

    long = ("small", "cpu", 0, "target.engine=transformers", "decode.batch_size=1", "drafter.layers=1")
    assert "in a batch of 256 (regenerate.batch_size)" in footprint(*long, longest=6000).obstacle
    assert footprint(*long, "regenerate.batch_size=2", longest=6000).engine_fits
