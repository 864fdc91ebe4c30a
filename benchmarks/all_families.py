"""Try every causal model that Transformers has, shrunk: `python -m benchmarks.all_families [TYPE...]`.

The others do not shrink by the usual keys, so that Transformers itself cannot run them, or are not causal.
"""

import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from transformers import AutoConfig, logging
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from actors.engines.protocol import EngineSetup
from actors.runtime.hardware import Hardware
from actors.target_worker import TargetWorker
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.drafters.registry import build_drafter
from pipeline.errors import first_line
from pipeline.target.loading import auto_class
from pipeline.target.model import TargetModel
from pipeline.target.spec import read_target
from tests import tiny
from tests.families import FAMILIES, SHAPE, save_family

SMALL = {
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_experts_per_tok", "moe_topk", "moe_k", "linear_num_key_heads"), 2),
    **dict.fromkeys(("n_group", "topk_group", "n_groups", "mamba_n_groups"), 1),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size", "kv_lora_rank", "q_lora_rank"), 16),
    **dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "index_head_dim", "rotary_dim"), 8),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "mamba_d_state", "state_size"), 8),
    **dict.fromkeys(("sliding_window", "attention_chunk_size", "index_topk", "mamba_chunk_size", "chunk_size"), 8),
    **{"linear_num_value_heads": 4, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_ssm": 64},
}
MOST_PARAMETERS = 2e7


def save_shrunk(folder: Path, model_type: str) -> None:
    usual = AutoConfig.for_model(model_type).to_dict()
    changes = {name: size for name, size in SMALL.items() if isinstance(usual.get(name), int)}
    if "kv_lora_rank" in changes:
        changes["num_key_value_heads"] = 4
    changes |= cast(dict[str, Any], FAMILIES.get(model_type, {}))
    config = AutoConfig.for_model(model_type, **{**SHAPE, **changes})
    with torch.device("meta"):
        assert auto_class(config).from_config(config).num_parameters() < MOST_PARAMETERS
    model = auto_class(config).from_pretrained(save_family(folder, model_type, spread=0.1, **changes))
    # Encoders have this head too, but their earlier positions see the later ones.
    short, long = (model(input_ids=torch.arange(2, stop)[None]).logits[:, :6] for stop in (8, 20))
    torch.testing.assert_close(short, long, atol=1e-3, rtol=1e-3)


def check(folder: Path) -> str:
    target = read_target(str(folder))
    warning = TargetWorker(Hardware("cpu", "float32", 1), EngineSetup(target, "transformers", (0, 2))).check_capture()
    assert warning is None, warning
    model = TargetModel(target, tiny.CPU, torch.float32)
    decoder = Decoder(model)
    prompt = tiny.prompts()[1]
    drafter = build_drafter(tiny.make_config("dflash", target, taps=[0, 2]))
    (generation,) = decoder.decode([Request(prompt)], DecodeOptions(12), drafter)
    logits = model.own_logits(torch.tensor(prompt + generation.output_ids).numpy())
    assert logits[len(prompt) - 1 : -1].argmax(-1).tolist() == generation.output_ids, "other tokens"
    assert isinstance(decoder.make_cache, partial)
    return " ".join([decoder.make_cache.func.__name__, *decoder.make_cache.keywords])


@torch.no_grad()
def outcome(model_type: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            save_shrunk(Path(folder), model_type)
        except Exception as error:
            return "other", first_line(error)
        try:
            return "right", check(Path(folder))
        except Exception as error:
            return "FAILED", f"{type(error).__name__}: {first_line(error)}"


if __name__ == "__main__":
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    totals: Counter[str] = Counter()
    for name in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdict, detail = outcome(name)
        totals[verdict] += 1
        print(f"{verdict:8}{name}: {detail}", flush=True)
    print(dict(totals))
