"""Which engines and which drafter a plan chooses, and what it knows that `train` would refuse."""

import json

import pytest

from actors.engines import source
from benchmarks.list_switches import listed_file, listing
from jobs.planning.engine_choice import choose_engine
from pipeline.target.config import read_config
from pipeline.target.spec import describe
from tests import runs
from tests.configs import CONFIGS

QWEN3 = CONFIGS["qwen3-1.7b"] | {"architectures": ["Qwen3ForCausalLM"], "tie_word_embeddings": False}
MIXTRAL = QWEN3 | {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
MIMO = QWEN3 | {"model_type": "mimo", "architectures": ["MiMoForCausalLM"]}
GEMMA = QWEN3 | {"model_type": "gemma3_text", "architectures": ["Gemma3ForCausalLM"]}
FP8_HEAD = {"quant_method": "modelopt", "quantized_layers": {"lm_head": {"quant_algo": "FP8"}}}


@pytest.fixture
def choose(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "source_root", lambda package: None)  # as where no engine is installed

    def call(config, *overrides, on_gpus=True):
        (tmp_path / "config.json").write_text(json.dumps(config))
        read = read_config(tmp_path, False)
        given = [word.partition("=")[0] for word in overrides]
        given = ["drafter.kind" if key == "drafter" else key for key in given]
        return choose_engine(runs.settings(*overrides), given, describe(read, "target"), read, tmp_path, on_gpus)

    return call


@pytest.mark.parametrize(
    ("config", "overrides", "chosen", "remark"),
    [
        (QWEN3, [], ("dfly", "sglang", None), None),
        (QWEN3 | {"quantization_config": FP8_HEAD}, [], ("dfly", "sglang", None), None),
        (QWEN3, ["plan.serve_with=vllm"], ("dflash", "vllm", None), None),
        (QWEN3, ["target.engine=vllm"], ("dflash", None, "vllm"), None),
        (QWEN3, ["plan.serve_with=vllm", "drafter=dflash2"], (None, "vllm", None), "never been run on vLLM"),
        (QWEN3, ["export.draft_vocabulary=32000"], ("dflash", "vllm", "vllm"), "does not read a smaller vocabulary"),
        (MIMO, [], ("dflash", "vllm", "vllm"), "MiMoForCausalLM has no switch"),
        (MIXTRAL, ["plan.serve_with=llamacpp"], ("dspark", "transformers", None), "llama.cpp can tap this target was"),
        (MIXTRAL, ["target.engine=transformers"], ("dfly", None, None), "but not served"),
    ],
)
def test_the_choice_can_run_and_be_served(config, overrides, chosen, remark, choose):
    choice = choose(config, *overrides)
    assert choice.obstacle is None
    assert tuple(map(choice.chosen.get, ("drafter.kind", "target.engine", "plan.serve_with"))) == chosen
    assert remark in " ".join(choice.remarks) if remark else not choice.remarks


@pytest.mark.parametrize(
    ("config", "overrides", "obstacle"),
    [
        (MIXTRAL, [], "vLLM's MixtralForCausalLM has no switch"),
        (MIMO, ["plan.serve_with=sglang"], "SGLang's MiMoForCausalLM has no switch"),
        (MIMO, ["target.engine=transformers"], "Transformers cannot read"),
        (GEMMA, ["target.engine=sglang"], "not tied"),
        (QWEN3 | {"architectures": ["NovelForCausalLM"]}, [], "SGLang has no NovelForCausalLM"),
        (QWEN3, ["plan.serve_with=llamacpp", "drafter=dfly"], "llama.cpp would not serve"),
        (QWEN3, ["plan.serve_with=llamacpp", "drafter=dflash", "decode.confidence_threshold=0.5"], "no confidence"),
        (QWEN3, ["plan.serve_with=llamacpp", "+target.llamacpp_options.draft_p_min=0.5"], "confidence_threshold in"),
        (
            QWEN3 | {"quantization_config": {"quant_method": "gptq", "lm_head": True}},
            [],
            "lm_head of target is quantised",
        ),
    ],
)
def test_what_the_job_would_refuse_is_the_obstacle(config, overrides, obstacle, choose):
    assert obstacle in choose(config, *overrides).obstacle


def test_a_cpu_runs_the_target_in_transformers_and_a_gpu_needs_wider_heads(choose):
    assert choose(MIXTRAL, on_gpus=False).obstacle is None
    assert "quantised with modelopt" in choose(QWEN3 | {"quantization_config": FP8_HEAD}, on_gpus=False).obstacle
    assert choose(QWEN3 | {"head_dim": 8}).chosen["drafter.head_dim"] == 16


@pytest.mark.parametrize(
    ("head", "obstacle"), [([], "no lm_head.weight"), (["qweight"], "is quantised"), (["weight", "weight_scale"], None)]
)
def test_the_index_says_how_the_head_is_stored(head, obstacle, choose, tmp_path):
    names = ["model.embed_tokens.weight", *(f"lm_head.{name}" for name in head)]
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(names, "one")}))
    found = choose(QWEN3).obstacle
    assert obstacle in found if obstacle else found is None


@pytest.mark.sglang
def test_the_listed_switches_are_sglangs():
    assert json.loads(listed_file("sglang").read_text()) == listing("sglang")
