"""What the jobs of a sweep share, and what tells them apart."""

from dataclasses import replace
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from jobs.config.overrides import key_of
from jobs.config.schema import LONGEST_TAG, Settings
from jobs.config.secrets import scrubbed
from pipeline.files import digest


def varied_values(sweep: list[str], own: list[str]) -> dict[str, str]:
    """Return a job's values of the keys that the sweep varies, given the overrides of both."""
    varied = [one.key_or_group for one in OverridesParser.create().parse_overrides(sweep) if one.is_sweep_override()]
    return {key_of(one): scrubbed(one.partition("=")[2].strip("'")) for one in own if key_of(one) in varied}


def in_one_group(settings: Settings, sweep_folder: Path, varied: dict[str, str]) -> Settings:
    wandb = settings.wandb
    group = wandb.group or f"{sweep_folder.name[:100]}-{digest(str(sweep_folder))[:6]}"
    tags = [*(wandb.tags or ()), *(f"{key}={value}"[:LONGEST_TAG] for key, value in varied.items())]
    return replace(settings, wandb=replace(wandb, group=group, tags=list(dict.fromkeys(tags))))
