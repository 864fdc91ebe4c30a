"""The head for multi-token prediction (MTP) that some targets come with."""

from typing import TYPE_CHECKING

from pipeline.serving.figures import Arm

if TYPE_CHECKING:
    from pipeline.target.spec import TargetSpec

# Targets whose head both SGLang and vLLM load from the target's own weights.
ARCHITECTURES = (
    *("DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM", "DeepseekV4ForCausalLM", "GlmMoeDsaForCausalLM"),
    *("Glm4MoeForCausalLM", "Glm4MoeLiteForCausalLM", "Glm5NextForConditionalGeneration"),
    *("Qwen3NextForCausalLM", "Qwen3_5ForCausalLM", "Qwen3_5MoeForCausalLM", "Qwen4ExpForConditionalGeneration"),
    *("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"),
    *("BailingMoeV2_5ForCausalLM", "Ernie4_5_MoeForCausalLM", "ExaoneMoEForCausalLM", "ExaoneMoeForCausalLM"),
    *("HYV3ForCausalLM", "HYV4ForCausalLM", "LongcatFlashForCausalLM", "MiMoForCausalLM", "NemotronHForCausalLM"),
)
LAYER_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
PROPOSALS = 3  # SGLang's own choice for these targets


def mtp_arms(target: "TargetSpec") -> list[Arm]:
    """Return the arm that drafts with the target's own head, if it has one."""
    from pipeline.target.config import read_config

    if target.architecture not in ARCHITECTURES:
        return []
    config = read_config(target.files.fetch([]), target.trust_remote_code)
    has_head = any(section.get(name) for section in (config.text, config.stored) for name in LAYER_COUNTS)
    return [Arm("mtp", PROPOSALS)] if has_head else []
