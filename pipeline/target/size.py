"""How large a target is, without loading its weights."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.files import object_in
from pipeline.target.config import TargetConfig, count_in
from pipeline.target.contents import WEIGHT_INDEX
from pipeline.target.parameters import target_parts
from pipeline.target.quantisation import PLAIN, Quantisation
from pipeline.target.spec import EXPERT_COUNTS, TargetSpec

CHOSEN_COUNTS = ("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_top_k")
SCALE_BYTES = 0.07  # beside each weight of under 8 bits


@dataclass(frozen=True)
class TargetSize:
    parameters: float  # with any vision tower
    active: float  # those that a token passes through, without the embedding and the head
    weight_bytes: float  # as served on a GPU
    vision_bytes: float  # the tower's part of those
    weights_known: bool  # from the files, and not from the count


def target_size(target: TargetSpec, config: TargetConfig, folder: Path) -> TargetSize:
    parts = target_parts(target, config)
    quantisation = Quantisation(config, folder)
    chosen = (count_in(config.text, *CHOSEN_COUNTS) or 1) / (count_in(config.text, *EXPERT_COUNTS) or 1)
    used = {"matrix": 1, "other": 1, "experts": chosen}
    counted = 0.0
    for part in parts:
        bits = quantisation.bits(part.name) if part.role in ("matrix", "experts") else PLAIN
        counted += part.count * (bits / 8 + (SCALE_BYTES if bits < 8 else 0))
    stored = _stored_bytes(folder) if config.quantisation else None
    return TargetSize(
        parameters=sum(part.count for part in parts),
        active=sum(part.count * used.get(part.role, 0) for part in parts),
        weight_bytes=stored or counted,
        vision_bytes=2 * sum(part.count for part in parts if part.role == "tower"),
        weights_known=stored is not None,
    )


def _stored_bytes(folder: Path) -> float | None:
    index = folder / WEIGHT_INDEX
    match object_in(index.read_bytes()) if index.is_file() else {}:
        case {"metadata": {"total_size": int(size)}}:
            return size
    return sum(file.stat().st_size for file in folder.glob("*.safetensors")) or None
