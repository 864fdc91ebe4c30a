"""Write a drafter's folder: the drafter, its card, and the model to serve if the target is an adapter."""

import shutil
from dataclasses import replace
from pathlib import Path

import torch

from jobs.config.schema import Settings
from jobs.inputs.gguf import exports_gguf, gguf_target
from jobs.inputs.origin import origin_of, with_options
from jobs.reporting.card import card_file, read_findings, sealed_card
from jobs.reporting.console import warn
from pipeline.drafters.backbone import Drafter
from pipeline.errors import require
from pipeline.hub import ModelFiles
from pipeline.serving.folder import holds_weights_of, replacing_drafter, save_drafter, weights_digest
from pipeline.serving.gguf import DRAFT_FILE, TARGET_FILE
from pipeline.serving.gguf.drafter import write_gguf_drafter
from pipeline.serving.gguf.target import GgufTarget
from pipeline.serving.origin import MERGED_TARGET, Origin
from pipeline.serving.pair import Pair
from pipeline.serving.swapping import link_or_copy
from pipeline.target.spec import TargetSpec
from pipeline.training.checkpoint import RunState


def pair_of_run(state: RunState, settings: Settings, target: TargetSpec, folder: Path) -> Pair:
    """A run that is only measured again may have other GPUs than its last step had."""
    state = replace(state, tensor_parallel=settings.target.tensor_parallel)
    pair = Pair.of_run(state, settings.export.draft_vocabulary)
    if exports_gguf(settings):
        pair = replace(with_gguf_files(pair, settings, folder), gguf_precision=gguf_target(settings, target).precision)
    return served_with(replace(pair, origin=with_options(pair.origin, settings.data.template_options)), target, folder)


def with_gguf_files(pair: Pair, settings: Settings, folder: Path) -> Pair:
    """Name the target's GGUF file, if the export in `folder` is one for llama.cpp."""
    file = Path(settings.target.gguf or folder / TARGET_FILE).expanduser().absolute()
    return replace(pair, target_gguf=str(file)) if exports_gguf(settings) else pair


def served_with(pair: Pair, target: TargetSpec, folder: Path) -> Pair:
    """Name this target, for a drafter in `folder`. No command may depend on the cache, where an adapter is merged."""
    path = str(folder / MERGED_TARGET) if target.adapter else target.path
    return replace(pair, target_path=path, target_commit=target.files.commit, origin=pair.origin.naming(target))


def check_replaceable(folder: Path, origin: Origin, drafter: Drafter) -> None:
    require(
        not (folder / "config.json").exists()
        or origin_of(ModelFiles(str(folder))).is_same_run(origin)
        or holds_weights_of(folder, drafter),
        f"{folder} holds another drafter, which export would write over. Choose another output_dir, or move it away.",
    )


def write_export(
    folder: Path,
    drafter: Drafter,
    dtype: str,
    pair: Pair,
    target: TargetSpec | None,
    run: Path | None = None,
    gguf: GgufTarget | None = None,
) -> Path:
    """Return the card, which has what `run` found out."""
    with replacing_drafter(folder) as new:
        save_drafter(new, drafter, getattr(torch, dtype), pair.origin)
        if gguf is not None:
            write_gguf_drafter(new / DRAFT_FILE, drafter, gguf)
            gguf.place(new / TARGET_FILE)
        elif (folder / DRAFT_FILE).exists() and not _has_same_weights(folder, new):
            warn(f"{folder / DRAFT_FILE} is of earlier weights. To write it again, set export.format=gguf.")
        card = card_file(folder)
        text = sealed_card(pair, str(folder), new, read_findings(run, pair, new))
        (new / card.name).write_text(text, encoding="utf-8")
        if target is not None and target.adapter and target.path != pair.target_path:
            with target.loading() as merged:
                shutil.copytree(merged, new / MERGED_TARGET, copy_function=link_or_copy)
            shutil.rmtree(folder / MERGED_TARGET, ignore_errors=True)
            (new / MERGED_TARGET).rename(folder / MERGED_TARGET)
    return card


def _has_same_weights(folder: Path, new: Path) -> bool:
    return (folder / "model.safetensors").exists() and weights_digest(folder) == weights_digest(new)
