"""Our training step beside those of other trainers that are installed: `python -m benchmarks.peers [SHAPE]`.

Each draws its own anchors, as many as ours. Written against speculators 0.9.0 and SpecForge 0.2.0.
"""

import json
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from pipeline.bench.measure import Work, compare
from pipeline.bench.shapes import SHAPES, Problem
from pipeline.bench.suite import step_ways, with_ratios
from pipeline.blocks import upload
from pipeline.errors import first_line

REPEATS = 7


def _qwen3_config(problem: Problem, attention: str) -> Any:
    from transformers import Qwen3Config

    return Qwen3Config(**problem.config.to_json(), attn_implementation=attention)


def _speculators(problem: Problem) -> Work:
    from speculators.losses.utils import resolve_loss_config
    from speculators.models.dflash import DFlashDraftModel, DFlashSpeculatorConfig

    config = problem.config
    on_cpu = problem.device.type == "cpu"
    model = DFlashDraftModel(
        DFlashSpeculatorConfig(
            transformer_layer_config=_qwen3_config(problem, "sdpa" if on_cpu else "simple_flex_attention"),
            draft_vocab_size=config.vocab_size,
            block_size=config.block_size,
            aux_hidden_state_layer_ids=[tap + 1 for tap in config.taps],
            mask_token_id=config.mask_token_id,
        )
    ).to(problem.device, problem.dtype)
    for shared in (model.embed_tokens, model.lm_head, model.verifier_lm_head):
        shared.requires_grad_(False).weight.data = problem.vocabulary.head
    ids = upload(problem.batch.input_ids, problem.device)[None]
    inputs = (problem.features.flatten(1)[None], ids, torch.ones_like(ids), problem.final_hidden[None], ids * 0)
    loss = resolve_loss_config("lk_hybrid", "eager" if on_cpu else "fused")

    def step() -> None:
        model(*inputs, loss_config=loss, max_anchors=problem.shape.anchors, per_position_loss_weight="dpace")[
            1
        ].backward()
        model.zero_grad()

    return step


def _specforge(problem: Problem) -> Work:
    from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
    from specforge.modeling.draft.dflash import DFlashDraftModel

    config = problem.config
    attention = "sdpa" if problem.device.type == "cpu" else "flex_attention"
    embedding = torch.nn.Embedding.from_pretrained(problem.vocabulary.head)
    head = torch.nn.Linear(1, 1, bias=False)
    head.weight = embedding.weight
    drafter = DFlashDraftModel(_qwen3_config(problem, attention)).to(problem.device, problem.dtype)
    model = OnlineDFlashModel(
        drafter,
        head,
        embedding,
        config.mask_token_id,
        config.block_size,
        attention,
        problem.shape.anchors,
        loss_type="dpace",
    )
    ids = upload(problem.batch.input_ids, problem.device)[None]

    def step() -> None:
        model(ids, problem.features.flatten(1)[None], torch.ones_like(ids).float())[0].backward()
        model.zero_grad()

    return step


# Each peer's step, and the loss that ours is given beside it. SpecForge's DFlash has only cross-entropy.
PEERS: dict[str, tuple[Callable[[Problem], Work], str]] = {
    "speculators": (_speculators, "lk_hybrid"),
    "specforge": (_specforge, "ce"),
}


def measure_peer(name: str, problem: Problem, repeats: int) -> dict[str, Any]:
    build, term = PEERS[name]
    try:
        ways = {"ours": step_ways(problem, term)["ours"], "baseline": build(problem)}
        return {"loss": term, **with_ratios(compare(ways, problem.device, repeats))}
    except Exception as error:  # another project's code, of a version that we may not know
        return {"error": f"{type(error).__name__}: {first_line(error)}"}


def main(shape: str | None = None) -> None:
    installed = [name for name in PEERS if find_spec(name)]
    if not installed:
        sys.exit(f"There is nothing to compare with. Install {' or '.join(PEERS)}.")
    on_gpu = torch.cuda.is_available()
    problem = Problem(SHAPES[shape or ("gpu" if on_gpu else "cpu")], torch.device("cuda" if on_gpu else "cpu"))
    print(json.dumps({name: measure_peer(name, problem, REPEATS) for name in installed}, indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
