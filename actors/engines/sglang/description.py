"""What SGLang serves, what it needs, and how it is launched."""

from __future__ import annotations

import importlib.metadata
import os
import shlex
from typing import TYPE_CHECKING, Any, ClassVar

from actors.engines.budget import Budget, Demand
from actors.engines.description import Description, Launch
from actors.engines.sglang.memory import sglang_budget
from actors.engines.sglang.switches import switches_of
from pipeline.errors import require

if TYPE_CHECKING:
    from pipeline.drafters.config import DrafterConfig
    from pipeline.serving.pair import Pair
    from pipeline.target.spec import TargetSpec

PLUGIN = "blockdraft_capture"
MODEL_PACKAGE = "actors.sglang_models"
# Targets whose class in SGLang has no switch for tapping layers for a block drafter. Our model package adds it.
TAPPED_BY_OUR_PACKAGE = (
    *("Qwen2ForCausalLM", "Qwen2MoeForCausalLM", "Glm4MoeForCausalLM", "MiniMaxM2ForCausalLM", "ApertusForCausalLM"),
    *("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration", "Mistral3ForConditionalGeneration"),
    *("Llama4ForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration"),
)


def model_package(config: DrafterConfig | None, target_type: str, architecture: str | None) -> dict[str, str]:
    """Return the environment that gives SGLang our model code, if the target or the drafter needs it."""
    for_target = architecture in TAPPED_BY_OUR_PACKAGE or target_type in ("qwen2", "gemma3_text")
    return {"SGLANG_EXTERNAL_MODEL_PACKAGE": MODEL_PACKAGE} if for_target or (config and config.needs_plugin) else {}


class SGLang(Description):
    name = "sglang"
    title = "SGLang"
    order = 1
    drafters: ClassVar = {"dflash": "DFLASH", "dflash2": "DFLASH", "dspark": "DSPARK", "dfly": "DSPARK"}
    config_key = "worker"
    best_drafter = "dfly"
    part_separator = " "
    runner = "actors.engines.sglang.engine:SGLangEngine"
    distributions = ("sglang",)
    tested_version = "1.0.1"
    expert_options = ("ep_size", "moe_a2a_backend")
    request_options = ("enable_dp_attention", "attn_dp_size")

    def budget(self, demand: Demand) -> Budget:
        return sglang_budget(demand)

    def refusal(self, pair: Pair) -> str | None:
        if self.method(pair.config) is None:
            return f"It has no worker for a {pair.config.kind} drafter."
        return "It does not read a smaller vocabulary." if pair.draft_vocabulary else None

    def launch(self, pair: Pair, draft: str) -> Launch:
        arguments = {"speculative_algorithm": str(self.method(pair.config)), "speculative_draft_model_path": draft}
        variables = model_package(pair.config, pair.target_type, pair.target_architecture)
        words = [f"{name}={value}" for name, value in variables.items()]
        words += ["python", "-m", "sglang.launch_server", "--model-path", pair.target_path, *pair.loading_flags()]
        for name, value in arguments.items():
            words += ["--" + name.replace("_", "-"), value]
        return Launch(shlex.join([*words, *pair.memory_flags(self.name)]), arguments)

    def remark(self, pair: Pair) -> str:
        text = "With a drafter, SGLang runs at most 48 requests at once, unless `--max-running-requests` says more."
        text = "" if pair.memory_flags(self.name) else text
        if model_package(pair.config, pair.target_type, pair.target_architecture):
            return f"{self.how_to_add_our_models} {text}".strip()
        return text

    def check_installation(self, for_capture: bool) -> str | None:
        warning = super().check_installation(for_capture)
        if for_capture:
            require(
                PLUGIN in importlib.metadata.entry_points(group="sglang.srt.plugins").names,
                "SGLang cannot find blockdraft's capture plugin. Run pip install on blockdraft in SGLang's "
                "environment, on every node: a copy of the source is not enough.",
            )
            allowed = os.environ.get("SGLANG_PLUGINS") or PLUGIN
            require(PLUGIN in allowed, f"SGLANG_PLUGINS leaves out the capture plugin. Add {PLUGIN} to it.")
        return warning

    def knows(self, target: TargetSpec) -> bool:
        is_ours = bool(model_package(None, target.model_type, target.architecture))
        return is_ours or switches_of(target.architecture or "") is not None

    def check_target(self, target: TargetSpec, drafter: DrafterConfig | None) -> None:
        require(
            target.tied or target.model_type != "gemma3_text",
            "SGLang does not load the head of a Gemma 3, and this one's is not tied. Set another target.engine.",
        )
        if drafter is None or model_package(None, target.model_type, target.architecture):
            return
        switches = switches_of(target.architecture or "")
        if switches is None or "DFLASH" in switches:
            return
        require(
            "DSPARK" in switches,
            f"SGLang's {target.architecture} has no switch that taps its layers for a block drafter. "
            "Set target.engine=transformers to train and measure there; SGLang could not serve the drafter.",
        )
        require(
            self.method(drafter) == "DSPARK",
            f"SGLang taps {target.architecture} only for its DSPARK worker, which does not serve {drafter.kind}. "
            "Set drafter=dspark or drafter=dfly.",
        )

    def capture_arguments(
        self, target: TargetSpec, drafter: DrafterConfig | None, taps: tuple[int, ...]
    ) -> dict[str, Any]:
        return {
            "enable_return_aux_hidden_states": True,
            # This names the convention for taps. Nothing is drafted.
            "speculative_algorithm": self.capture_algorithm(target, drafter),
            "return_aux_hidden_state_layer_ids": list(taps),
            "disable_radix_cache": True,  # a prefix hit would skip tokens
            "disable_cuda_graph": True,  # nothing is decoded
        }

    def capture_algorithm(self, target: TargetSpec, drafter: DrafterConfig | None) -> str:
        """Return the algorithm whose taps the drafter will get when it is served."""
        has_own_switch = "DSPARK" in (switches_of(target.architecture or "") or ())
        return "DSPARK" if has_own_switch and drafter and self.method(drafter) == "DSPARK" else "DFLASH"


ENGINE = SGLang()
