"""What SGLang serves, and its launch command."""

import shlex

from pipeline.drafters.config import DrafterConfig
from pipeline.serving.pair import Pair

MODEL_PACKAGE = "actors.sglang_models"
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


def refusal(pair: Pair) -> str | None:
    if pair.config.worker is None:
        return f"It has no worker for a {pair.config.kind} drafter."
    if pair.draft_vocabulary:
        return "It does not read a smaller vocabulary."
    return None


def command(pair: Pair, draft: str) -> str:
    words = ["python", "-m", "sglang.launch_server", "--model-path", pair.target_path, *pair.loading_flags()]
    words += ["--speculative-algorithm", str(pair.config.worker), "--speculative-draft-model-path", draft]
    if needs_model_package(pair.config, pair.target_type, pair.target_architecture):
        words.insert(0, f"SGLANG_EXTERNAL_MODEL_PACKAGE={MODEL_PACKAGE}")
    return shlex.join(words)


def remark(pair: Pair) -> str:
    text = "With a drafter, SGLang runs at most 48 requests at once, unless `--max-running-requests` says more."
    if needs_model_package(pair.config, pair.target_type, pair.target_architecture):
        return f"Install blockdraft beside SGLang first: it holds model code that this pair needs. {text}"
    return text
