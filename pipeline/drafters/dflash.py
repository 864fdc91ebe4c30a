"""DFlash: the backbone as it is, with the anchor's position silent."""

from dataclasses import dataclass

from pipeline.drafters.backbone import Drafter
from pipeline.drafters.config import DrafterConfig


@dataclass(frozen=True, kw_only=True)
class DFlashConfig(DrafterConfig):
    kind = "dflash"
    architecture = "DFlashDraftModel"
    can_keep_tokens = True


class DFlash(Drafter):
    config_type = DFlashConfig
