"""Find the drafters. A new one is a file in this package that subclasses `Drafter`; nothing has to list it."""

import importlib
import pkgutil
from functools import cache

import torch

import pipeline.drafters
from pipeline.drafters.backbone import Drafter
from pipeline.drafters.config import DrafterConfig
from pipeline.errors import require


@cache
def drafter_types() -> dict[type[DrafterConfig], type[Drafter]]:
    for module in pkgutil.iter_modules(pipeline.drafters.__path__, "pipeline.drafters."):
        importlib.import_module(module.name)
    models = Drafter.__subclasses__()
    for model in models:  # the list grows, so that one drafter may build on another
        models.extend(model.__subclasses__())
    return {model.config_type: model for model in models if "config_type" in vars(model)}


def config_type(kind: str) -> type[DrafterConfig]:
    kinds = {config.kind: config for config in drafter_types()}
    require(kind in kinds, f"There is no drafter '{kind}'. Choose one of {', '.join(sorted(kinds))}.")
    return kinds[kind]


def build_drafter(config: DrafterConfig, seed: int = 0) -> Drafter:
    """Build a drafter in fp32 on the CPU, whose weights depend on the seed alone."""
    model_type = drafter_types()[type(config)]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        drafter = model_type(config)
        drafter.initialise()
    return drafter
