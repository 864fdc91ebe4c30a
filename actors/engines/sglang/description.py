"""What SGLang serves, what it needs, and how it is launched."""

from __future__ import annotations

import importlib.metadata
import json
import os
import shlex
from typing import TYPE_CHECKING, Any, ClassVar

from actors.engines.budget import Budget, Demand
from actors.engines.description import Description, Launch
from actors.engines.flags import spelled
from actors.engines.mtp import mtp_arms
from actors.engines.sglang.memory import sglang_budget
from actors.engines.sglang.switches import switches_of
from pipeline.errors import require
from pipeline.serving.figures import Arm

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
# Options that its server spells otherwise, takes as one JSON list, or can be told to switch off.
RENAMED = {
    "disable_cuda_graph": ("disable_decode_cuda_graph", "disable_prefill_cuda_graph"),
    "fp8_gemm_runner_backend": ("fp8_gemm_backend",),
    "fp4_gemm_runner_backend": ("fp4_gemm_backend",),
    "ep_join_mode": ("elastic_ep_join_mode",),
    "ep_join_rank_offset": ("elastic_ep_join_rank_offset",),
}
JSON_LISTS = (
    *("decoupled_spec_connect_endpoints", "forward_hooks", "sidecar_args"),
    "remote_instance_weight_loader_send_weights_group_ports",
)
NEGATABLE = (
    *("allow_local_media_files", "allow_private_media_hosts", "dcp_replicate_q_proj", "dllm_fdfo"),
    *("enable_decoder_swa_bounded_replay", "enable_dsa_fused_indexer", "enable_flashmla_prefill_token_packing"),
    *("enable_fused_qk_norm_rope", "enable_megamoe_for_layernorm_sp", "enable_tf32_matmul"),
    *("enable_tp_lm_head_all_to_all", "experts_shared_outer_loras", "lora_strict_loading", "mm_enable_dp_encoder"),
    *("ple_offload_embedding", "speculative_enable_w4a4_mxfp4_megamoe"),
)


def server_flags(options: dict[str, Any]) -> list[str]:
    renamed = {
        flag: json.dumps(value) if name in JSON_LISTS and value is not None else value
        for name, value in options.items()
        for flag in RENAMED.get(name, (name,))
    }
    return spelled(renamed, NEGATABLE.__contains__)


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
    server = "actors.engines.sglang.server:SGLangServer"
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
        arm = Arm("drafter", pair.config.proposals, draft)
        return Launch(self.command(pair, arm), self._speculation(pair, arm))

    def command(self, pair: Pair, arm: Arm) -> str:
        speculation = self._speculation(pair, arm)
        # The user's options for speculation are about a drafter, and they never take the place of the arm's own.
        others = {
            name: value
            for name, value in pair.server_arguments(self.name).items()
            if name not in speculation and (arm.draft or not name.startswith("speculative_"))
        }
        variables = model_package(pair.config if arm.draft else None, pair.target_type, pair.target_architecture)
        words = [f"{name}={value}" for name, value in variables.items()]
        words += ["python", "-m", "sglang.launch_server", "--model-path", pair.target_path, *pair.loading_flags()]
        return shlex.join([*words, *server_flags(speculation | others)])

    def _speculation(self, pair: Pair, arm: Arm) -> dict[str, Any]:
        verified = {"speculative_num_draft_tokens": arm.proposals + 1}
        if arm.kind == "plain":
            return {}
        if arm.kind == "lookup":
            one_branch = {**verified, "speculative_ngram_max_bfs_breadth": 1} if arm.proposals else {}
            return {"speculative_algorithm": "NGRAM", **one_branch}
        if arm.kind == "mtp":
            chain = {"speculative_num_steps": arm.proposals, "speculative_eagle_topk": 1}
            return {"speculative_algorithm": "NEXTN", **chain, **verified}
        worker = self.method(pair.config)
        fewer = {"speculative_dspark_block_size": arm.proposals} if worker == "DSPARK" else verified
        drafting = {"speculative_algorithm": worker, "speculative_draft_model_path": arm.draft}
        return drafting | fewer if 0 < arm.proposals < pair.config.proposals else drafting

    def base_arguments(self, device: str, dtype: str, requests: int) -> dict[str, Any]:
        return {**({"device": device} if device == "cpu" else {}), "dtype": dtype, "max_running_requests": requests}

    def free_arms(self, target: TargetSpec, proposals: int) -> list[Arm]:
        """Its lookup proposes a tree, whose size cannot be compared with a block's."""
        return [Arm("lookup"), *mtp_arms(target)]

    def fewer_proposals(self, config: DrafterConfig) -> bool:
        return self.method(config) in ("DFLASH", "DSPARK")

    def remark(self, pair: Pair) -> str:
        text = "With a drafter, SGLang runs at most 48 requests at once, unless `--max-running-requests` says more."
        text = "" if pair.server_arguments(self.name) else text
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
