"""The drafter that a run starts from: new, with the target's last layers, or warm from somebody's folder."""

from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from pipeline.drafters.backbone import Drafter
from pipeline.drafters.config import DrafterConfig
from pipeline.drafters.derive import SHARED_WITH_TARGET, derive_config
from pipeline.drafters.registry import build_drafter
from pipeline.errors import require
from pipeline.serving.folder import read_drafter
from pipeline.target.spec import TargetSpec
from pipeline.target.vocabulary import locate_vocabulary
from pipeline.target.weights import layer_weights, stored_modules
from pipeline.training.quick_start import rate_factor, source_taps, start_quickly

# Changing these leaves every weight's shape and meaning as it was.
FREE_IN_A_WARM_START = ("proposals", "sliding_window", "is_causal", "layer_types", "max_position_embeddings")


@dataclass(frozen=True)
class Initialisation:
    config: DrafterConfig
    target: TargetSpec
    seed: int
    init_from: str | None = None
    copy_target_layers: bool = False
    init_commit: str | None = None  # of a drafter on the Hub
    quick_start: bool = False

    def drafter(self, fresh: bool = False) -> Drafter:
        """Build the drafter. `fresh` takes no weights from anywhere, for a caller about to load a checkpoint."""
        drafter = build_drafter(self.config, self.seed)
        if fresh:
            return drafter
        if self.init_from is not None:
            proposals = self.config.proposals
            drafter.inherit(read_drafter(self.init_from, self.target, "train.init_from", proposals, self.init_commit))
        elif self.quick_start:
            start_quickly(drafter, self._target_layers(drafter, [tap + 1 for tap in source_taps(self.config)]))
        else:
            self._copy_last_layers(drafter)
        return drafter

    def rate_factor(self, name: str) -> float:
        """Return the multiple of the learning rate that suits this parameter's start."""
        return rate_factor(name) if self.quick_start else 1.0

    def _copy_last_layers(self, drafter: Drafter) -> None:
        last = list(reversed(range(self.target.depth)))[: len(drafter.layers)]
        for layer, theirs in zip(reversed(drafter.layers), self._target_layers(drafter, last), strict=False):
            own = layer.state_dict()
            fitting = {name: weight for name, weight in theirs.items() if weight.shape == own[name].shape}
            layer.load_state_dict(own | fitting)

    def _target_layers(self, drafter: Drafter, numbers: list[int]) -> list[dict[str, Tensor]]:
        """Read the weights of these layers that have a namesake in the drafter's, unless none are to be copied."""
        family = self.target.family
        if not self.copy_target_layers or family.has_norms_after_branches:
            return [{} for _ in numbers]
        names = list(drafter.layers[0].state_dict())
        with self.target.loading():
            modules = stored_modules(self.target)
            prefix = locate_vocabulary(self.target).decoder_prefix
            layers = [layer_weights(modules, f"{prefix}layers.{number}", names) for number in numbers]
        for layer in layers:
            layer |= {name: weight.float() + family.norm_offset for name, weight in layer.items() if "norm" in name}
        return layers


def warm_config(stored: DrafterConfig, kind: str, target: TargetSpec, options: dict[str, Any]) -> DrafterConfig:
    """Return the stored drafter's config with the user's `options` on top, as a drafter of `kind`."""
    require(
        kind == stored.kind or not stored.own_options(),
        f"train.init_from holds a {stored.kind} drafter, whose extra parts {kind} has no place for. "
        f"Set drafter={stored.kind}, or start from a dflash folder.",
    )
    inherited = {name: value for name, value in asdict(stored).items() if name not in SHARED_WITH_TARGET}
    if options.keys() & {"layer_types", "sliding_window"}:
        del inherited["layer_types"]
    for name, theirs in {**inherited, "layers": len(stored.layer_types)}.items():
        ours = options.get(name, theirs)
        require(
            name in FREE_IN_A_WARM_START or theirs == (tuple(ours) if isinstance(ours, list) else ours),
            f"drafter.{name} is {ours}, but train.init_from was trained with {theirs}. Set drafter.{name}=null.",
        )
    return derive_config(kind, target, **{**inherited, "layers": len(stored.layer_types), **options})
