"""What vLLM serves, and its launch command."""

import json
import shlex
from typing import Any

from pipeline.drafters.config import DrafterConfig
from pipeline.serving.pair import Pair
from pipeline.target.families import family_of


def refusal(pair: Pair) -> str | None:
    config = pair.config
    if config.vllm_method is None:
        return f"It has no method for a {config.kind} drafter."
    if config.scales_embedding and family_of(pair.target_type).scales_embedding:
        return f"It gives a drafter this target's embedding unscaled, and {config.kind} is trained on it scaled."
    return None


def speculative_config(config: DrafterConfig, draft: str) -> dict[str, Any]:
    return {"method": config.vllm_method, "model": draft, "num_speculative_tokens": config.proposals}


def command(pair: Pair, draft: str) -> str:
    speculative = json.dumps(speculative_config(pair.config, draft))
    return shlex.join(["vllm", "serve", pair.target_path, *pair.loading_flags(), "--speculative-config", speculative])


def remark(pair: Pair) -> str:
    return "Install blockdraft beside vLLM first: its plugin holds this model." if pair.config.needs_plugin else ""
