"""The shell commands that serve a drafter."""

import json
import shlex
from pathlib import Path

from pipeline.drafters.config import DrafterConfig
from pipeline.training.checkpoint import RunState

SGLANG_MODELS = "actors.sglang_models"  # our package of models for SGLang
# Targets whose class in SGLang has no switch for tapping layers for a block drafter. Our package adds it.
TAPPED_BY_OUR_PACKAGE = (
    *("Qwen2ForCausalLM", "Qwen2MoeForCausalLM", "Glm4MoeForCausalLM", "MiniMaxM2ForCausalLM", "ApertusForCausalLM"),
    *("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration", "Mistral3ForConditionalGeneration"),
    *("Llama4ForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration"),
)


def needs_model_package(config: DrafterConfig | None, target_type: str, architecture: str | None) -> bool:
    """Checkpoints of format 1 hold only the target's type."""
    for_target = architecture in TAPPED_BY_OUR_PACKAGE or target_type in ("qwen2", "gemma3_text")
    return for_target or (config is not None and config.needs_plugin)


def serve_commands(state: RunState, folder: Path) -> dict[str, str]:
    """Return the command for the drafter in `folder`, by engine. An engine that cannot serve it is left out."""
    config = state.config
    commands = {}
    if config.worker:
        sglang = ["python", "-m", "sglang.launch_server", "--model-path", state.target_path, *_loading_flags(state)]
        sglang += ["--speculative-algorithm", config.worker, "--speculative-draft-model-path", str(folder)]
        if needs_model_package(config, state.target_type, state.target_architecture):
            sglang.insert(0, f"SGLANG_EXTERNAL_MODEL_PACKAGE={SGLANG_MODELS}")
        commands["SGLang"] = shlex.join(sglang)
    if config.vllm_method:
        speculative = {"method": config.vllm_method, "model": str(folder), "num_speculative_tokens": config.proposals}
        vllm = ["vllm", "serve", state.target_path, *_loading_flags(state)]
        commands["vLLM"] = shlex.join([*vllm, "--speculative-config", json.dumps(speculative)])
    return commands


def _loading_flags(state: RunState) -> list[str]:
    flags = []
    if state.tensor_parallel > 1:
        flags += ["--tensor-parallel-size", str(state.tensor_parallel)]
    if state.trust_remote_code:
        flags += ["--trust-remote-code"]
    return flags
