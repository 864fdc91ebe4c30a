"""From a checkpoint to a folder that an engine serves, with its model card."""

import json
import shlex
from pathlib import Path
from typing import Any

import torch

from pipeline.checkpoint import Checkpoint, RunState
from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.folder import drafter_with, write_drafter
from pipeline.files import replacing

SGLANG_MODELS = "actors.sglang_models"  # our package of models for SGLang
# Targets whose SGLang model has no switch for tapping layers. Our package adds it.
TARGETS_NEEDING_PLUGIN = ("qwen2", "gemma3_text")


def needs_model_package(config: DrafterConfig | None, target_type: str) -> bool:
    return target_type in TARGETS_NEEDING_PLUGIN or (config is not None and config.needs_plugin)


def serve_commands(state: RunState, folder: Path) -> dict[str, str]:
    """Return the shell command that serves the drafter in `folder`, by engine."""
    config = state.config
    loading = []
    if state.tensor_parallel > 1:
        loading += ["--tensor-parallel-size", str(state.tensor_parallel)]
    if state.trust_remote_code:
        loading += ["--trust-remote-code"]

    sglang = ["python", "-m", "sglang.launch_server", "--model-path", state.target_path, *loading]
    sglang += ["--speculative-algorithm", config.worker, "--speculative-draft-model-path", str(folder)]
    if needs_model_package(config, state.target_type):
        sglang.insert(0, f"SGLANG_EXTERNAL_MODEL_PACKAGE={SGLANG_MODELS}")
    commands = {"SGLang": shlex.join(sglang)}
    if config.vllm_method:
        speculative = {"method": config.vllm_method, "model": str(folder), "num_speculative_tokens": config.proposals}
        vllm = ["vllm", "serve", state.target_path, *loading, "--speculative-config", json.dumps(speculative)]
        commands["vLLM"] = shlex.join(vllm)
    return commands


def export(checkpoint: Checkpoint, folder: Path) -> None:
    state = checkpoint.state
    write_drafter(folder, drafter_with(state.config, checkpoint.weights()), getattr(torch, state.dtype))
    write_model_card(checkpoint, folder, None)


def write_model_card(checkpoint: Checkpoint, folder: Path, measured: dict[str, Any] | None) -> None:
    """`measured` is an evaluation's summary."""
    state, config = checkpoint.state, checkpoint.state.config
    lines = [
        *("---", "tags: [speculative-decoding, blockdraft]", "---", f"# A {config.kind} drafter", ""),
        f"It proposes {config.proposals} tokens a round, and works only with this target:",
        *("", f"    {state.target_path}", "", "## Accepted length", ""),
        _describe(measured) if measured else "Not measured for this export. `blockdraft eval` measures it.",
        *("", "## Serving", ""),
    ]
    if needs_model_package(config, state.target_type):
        lines += ["Install blockdraft beside SGLang first: it holds model code that this pair needs.", ""]
    for engine, command in serve_commands(state, folder).items():
        lines += [f"{engine}:", "", f"    {command}", ""]
    lines += ["With a drafter, SGLang runs at most 48 requests at once, unless `--max-running-requests` says more.", ""]
    lines += ["## Recipe", "", f"Exported after step {state.step}. The target and the data are given by hash.", ""]
    lines += [f"    {name}: {json.dumps(value)}" for name, value in state.identity.items()]
    with replacing(folder / "README.md") as file:
        file.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _describe(measured: dict[str, Any]) -> str:
    interval = measured["accept_length_interval"]
    spread = f" (95% interval {interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
    return (
        f"{measured['accept_length']:.2f}{spread}, by real decoding of {measured['prompts']} prompts "
        f"at temperature {measured['temperature']:g} with the {measured['engine']} engine."
    )
