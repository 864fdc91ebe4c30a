"""An engine is offered only where it serves what was trained, and cheaper rounds propose the same."""

import json
import shlex
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from actors.engines.registry import ENGINES, SERVERS, refusals, serve_commands, serving_budget
from jobs.reporting.card import card_text
from pipeline.bench.rounds import measure_rounds
from pipeline.bench.shapes import SHAPES, Problem
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.decoding.sampling import Sampling
from pipeline.drafters.proposing import ProposalHead
from pipeline.errors import UserError
from pipeline.serving.figures import Arm
from pipeline.serving.folder import read_drafter, write_drafter
from pipeline.serving.pair import Pair
from pipeline.target.config import read_config
from pipeline.target.spec import describe
from tests import tiny
from tests.engine_configs import save_kind

GEMMA = {"target_type": "gemma3_text", "target_architecture": "Gemma3ForCausalLM"}
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1, "high_freq_factor": 4}
KEPT = torch.arange(1, 48, 2)


def pair_of(kind, options=(), **changes):
    return replace(Pair.of_target(tiny.make_config(kind, **dict(options)), tiny.spec()), **changes)


@pytest.mark.parametrize(
    ("kind", "options", "changes", "left_out"),
    [
        ("dflash", {}, {}, {}),
        ("dflash2", {}, {}, {}),
        ("dspark", {}, {}, {}),
        ("dfly", {}, {}, {"llama.cpp": "does not know dfly"}),
        ("dflash", MIXED, {}, {"llama.cpp": "both kinds"}),
        ("dflash", {**MIXED, "is_causal": False}, {}, {}),
        ("dflash", {"rope_parameters": LLAMA3}, {}, {"llama.cpp": "llama3"}),
        ("dflash2", {}, GEMMA, {"llama.cpp": "embedding scaled"}),
        ("dspark", {}, GEMMA, {"vLLM": "embedding unscaled"}),
        ("dspark", {"sample_from_anchor": False}, {}, {"llama.cpp": "too short"}),
        ("dspark", {"confidence_head_with_markov": False}, {}, {"llama.cpp": "confidence head"}),
        ("dspark", {}, {"draft_vocabulary": 9}, {"SGLang": "smaller vocabulary"}),
        ("dflash", {}, {"draft_vocabulary": 9}, {"SGLang": "smaller vocabulary", "llama.cpp": "only for dspark"}),
    ],
)
def test_an_engine_that_would_compute_something_else_is_left_out_with_the_reason(kind, options, changes, left_out):
    pair = pair_of(kind, options, **changes)
    assert refusals(pair).keys() == left_out.keys()
    assert serve_commands(pair, "/draft").keys() == {"SGLang", "vLLM", "llama.cpp"} - left_out.keys()
    card = card_text(pair, "/draft", None)
    for engine, reason in left_out.items():
        assert reason in card.partition(f"Not with {engine}.")[2]
        assert f"{engine}:\n" not in card


def test_a_drafter_inherits_how_it_is_served_or_names_that_itself():
    def variant(kind, **attributes):
        config = tiny.make_config(kind)
        own = type("Own", (type(config),), {"kind": "own", **attributes})
        return replace(pair_of(kind), config=own(**vars(config)))

    assert serve_commands(variant("dspark"), "/draft") == serve_commands(pair_of("dspark"), "/draft")
    pair = variant("dflash", worker="DSPARK", vllm_method="dspark", llamacpp_type=None)
    commands = serve_commands(pair, "/draft")
    assert commands.keys() == {"SGLang", "vLLM"}
    assert "--speculative-algorithm DSPARK" in commands["SGLang"]
    assert '"method": "dspark"' in commands["vLLM"]
    assert pair.config.scales_embedding
    assert pair.config.to_json()["block_size"] == pair.config.proposals


def test_the_commands_load_the_target_as_training_did_and_fetch_what_is_on_the_hub():
    assert "--tensor-parallel-size" not in card_text(pair_of("dflash"), "/draft", None)
    pair = pair_of("dflash", target_path="org/model", tensor_parallel=4, trust_remote_code=True)
    commands = serve_commands(pair, "me/drafter")
    assert all("--tensor-parallel-size 4 --trust-remote-code --spec" in commands[name] for name in ("SGLang", "vLLM"))
    assert commands["llama.cpp"].startswith("blockdraft export draft=me/drafter target.path=org/model export.")
    assert "at most 48 requests" in card_text(pair, "/draft", None)


def test_llamacpps_commands_ask_for_the_file_of_a_target_that_we_do_not_write():
    export, serve = serve_commands(pair_of("dflash", target_type="mistral"), "d")["llama.cpp"].split("\n")
    assert "target.gguf=YOUR_TARGET.gguf" in export and "--model YOUR_TARGET.gguf" in serve


def with_options(kind, engine, **options):
    return pair_of(kind, budget=serving_budget(engine, options, dtype="float32", requests=64, ways=1, gpu=None))


def test_commands_carry_what_was_measured_with_and_no_secret_or_address():
    private = {"api_key": "k3y-of-ours", "model_loader_extra_config": {"password": "k3y"}, "host": "::", "port": 81}
    own = {"disable_cuda_graph": True, "enable_metrics": False, "served_model_name": "it's $(mine)", "page_size": None}
    commands = serve_commands(with_options("dflash", "sglang", **private, **own), "/draft")
    assert shlex.split(commands["SGLang"].partition("/draft")[2]) == [
        *("--device", "cpu", "--dtype", "float32", "--max-running-requests", "64"),
        *("--disable-decode-cuda-graph", "--disable-prefill-cuda-graph", "--served-model-name", "it's $(mine)"),
    ]
    assert commands["vLLM"].endswith("' --dtype float32 --max-model-len -1 --max-num-seqs 64")

    own = {"max_num_seqs": 3, "async_scheduling": False, "disable_log_stats": False, "attention_config": {"a": [1]}}
    command = serve_commands(with_options("dflash", "vllm", **private, **own), "/draft")["vLLM"]
    assert command.endswith("""--max-num-seqs 3 --no-async-scheduling --attention-config '{"a": [1]}'""")


def test_the_arms_commands_differ_only_in_how_they_speculate():
    def speculation(engine, pair, arm):
        plain, own = (shlex.split(ENGINES[engine].command(pair, one)) for one in (Arm("plain"), arm))
        assert "specul" not in "".join(plain)
        assert [word for word in own if word in plain] == plain
        return " ".join(word for word in own if word not in plain)

    pair = with_options("dflash", "sglang", speculative_draft_window_size=32)
    assert speculation("sglang", pair, Arm("lookup")) == "--speculative-algorithm NGRAM"
    fewer = Arm("drafter", 1, "/d")
    assert speculation("sglang", pair, fewer).endswith("draft-tokens 2 --speculative-draft-window-size 32")
    pair = with_options("dfly", "vllm", speculative_config={"enforce_eager": True, "num_speculative_tokens": 9})
    assert speculation("sglang", pair, fewer).endswith("--speculative-dspark-block-size 1")
    expected = {"enforce_eager": True, "method": "dflash", "model": "/d", "num_speculative_tokens": 1}
    assert json.loads(speculation("vllm", pair, fewer).partition(" ")[2]) == expected
    assert speculation("vllm", pair, Arm("mtp", 3)).endswith('{"method": "mtp", "num_speculative_tokens": 3}')


@pytest.mark.parametrize(("layers", "heads"), [(0, []), (1, [Arm("mtp", 3)])])
def test_a_target_that_has_an_mtp_head_gets_an_arm_for_it(layers, heads, tmp_path):
    folder = save_kind("latent", tmp_path, num_nextn_predict_layers=layers)
    target = describe(read_config(folder, False), str(folder))
    arms = {name: server.free_arms(target, 7) for name, server in SERVERS.items()}
    assert arms == {
        "sglang": [Arm("lookup"), *heads],
        "vllm": [Arm("lookup", 7), *heads],
        "llamacpp": [Arm("lookup", 3), Arm("lookup", 5)],
    }


@pytest.mark.parametrize(("options", "written"), [({}, False), ({"sliding_window": 6}, True), (MIXED, None)])
def test_causality_is_written_out_and_reads_back_as_it_was(options, written, tmp_path):
    drafter = tiny.random_drafter(**options)
    write_drafter(tmp_path, drafter, torch.float32)
    assert json.loads((tmp_path / "config.json").read_text()).get("is_causal") is written
    assert read_drafter(str(tmp_path), tiny.spec()).config == drafter.config


@pytest.mark.parametrize(("width", "head_reads"), [(4, 1), (32, 3)])
def test_a_narrow_correction_gives_the_same_scores_from_one_reading_of_the_head(width, head_reads):
    drafter = tiny.random_drafter("dfly", hidden_correction_intermediate_size=width)
    hidden = torch.randn(2, 3, 32)
    previous = torch.randint(48, (2, 3))
    reads = []

    def counting(x):
        reads.append(1)
        return x @ tiny.vocabulary().head.T

    head = ProposalHead(drafter, tiny.vocabulary(), counting)
    reads.clear()
    scores_of = head.for_block(hidden)
    served = torch.stack([scores_of(slot, previous[:, slot]) for slot in range(3)], 1)
    assert sum(reads) == head_reads
    torch.testing.assert_close(served, drafter.scores(hidden, previous, tiny.vocabulary()))


def test_the_benchmark_of_rounds_compares_both_widths():
    figures = measure_rounds(Problem(SHAPES["tiny"], tiny.CPU), repeats=1)
    assert figures["dfly_ratio"] == figures["seconds"]["dfly"] / figures["seconds"]["dspark"] > 0
    assert figures["dfly_wide_ratio"] > 0


@pytest.mark.parametrize("kind", ["dflash", "dspark", "dfly"])
def test_a_smaller_vocabulary_keeps_its_tokens_scores_and_the_output(kind, tmp_path):
    drafter = tiny.random_drafter(kind)
    hidden = torch.randn(2, 3, 32)
    previous = torch.randint(48, (2,))
    whole = drafter.scores(hidden[:, 1], previous, tiny.vocabulary())
    drafter.keep_tokens(KEPT, tiny.vocabulary())
    write_drafter(tmp_path, drafter, torch.float32)
    stored = load_file(tmp_path / "model.safetensors")
    assert torch.equal(stored["d2t"] + torch.arange(24), KEPT)
    assert torch.equal(stored["lm_head.weight"], tiny.vocabulary().head[KEPT])

    served = read_drafter(str(tmp_path), tiny.spec())
    scores = ProposalHead(served, tiny.vocabulary()).for_block(hidden)(1, previous)
    torch.testing.assert_close(scores[:, KEPT], whole[:, KEPT])
    assert scores[:, ::2].isneginf().all()
    requests = [Request(prompt) for prompt in tiny.prompts()]
    plain, ours = (tiny.decoder().decode(requests, DecodeOptions(12), one) for one in (None, served))
    assert [one.output_ids for one in ours] == [one.output_ids for one in plain]
    sampled = tiny.decoder().decode(requests, DecodeOptions(12, Sampling(1.0)), served)
    assert {token % 2 for one in sampled for block in one.rounds for token in block.proposed} == {1}

    save_file({**stored, "d2t": stored["d2t"] + 1}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="d2t does not name"):
        read_drafter(str(tmp_path), tiny.spec())
