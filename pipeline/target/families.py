"""What differs by family, and cannot be told from a model's structure or from the usual keys of its config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Values = Mapping[str, Any]


def _usual_logit_scale(values: Values) -> float:
    multiplier = values.get("logit_scale") or values.get("lm_head_multiplier") or 1.0
    return float(multiplier / (values.get("logits_scaling") or 1.0))


@dataclass(frozen=True)
class Family:
    scales_embedding: bool = False  # by the root of the hidden size, inside the module that draft workers call
    norm_offset: float = 0.0  # what a norm adds to its stored weight
    has_norms_after_branches: bool = False  # its layers' weights would then mean another thing in a drafter
    depth_key: str = "num_hidden_layers"
    logit_scale: Callable[[Values], float] = _usual_logit_scale


OFFSET_NORMS = Family(norm_offset=1.0)
GEMMA = Family(scales_embedding=True, norm_offset=1.0, has_norms_after_branches=True)
# By how the model type begins.
FAMILIES = {
    "gemma": GEMMA,
    "vaultgemma": GEMMA,
    "qwen3_next": OFFSET_NORMS,
    "qwen3_5": OFFSET_NORMS,
    "qwen4": OFFSET_NORMS,
    "minimax_m3": OFFSET_NORMS,
    "muse_glimmer": OFFSET_NORMS,
    "step3p": OFFSET_NORMS,
    "longcat_flash": Family(depth_key="num_layers"),
    "hyperclovax": Family(logit_scale=lambda values: values.get("logits_scaling") or 1.0),
    "minicpm3": Family(logit_scale=lambda values: values["dim_model_base"] / values["hidden_size"]),
}


def family_of(model_type: str) -> Family:
    if model_type == "nemotron":  # and not the hybrids whose names begin with it
        return OFFSET_NORMS
    return next((family for start, family in FAMILIES.items() if model_type.startswith(start)), Family())
