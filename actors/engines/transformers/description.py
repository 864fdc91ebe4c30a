"""Transformers runs any drafter with our own decoder, and serves none."""

from __future__ import annotations

from typing import TYPE_CHECKING

from actors.engines.description import Description

if TYPE_CHECKING:
    from pipeline.drafters.config import DrafterConfig
    from pipeline.serving.pair import Pair
    from pipeline.target.spec import TargetSpec


class Transformers(Description):
    name = "transformers"
    title = "Transformers"
    order = 0
    runner = "actors.engines.transformers.engine:TransformersEngine"

    def refusal(self, pair: Pair) -> str | None:
        return None

    def check_target(self, target: TargetSpec, drafter: DrafterConfig | None) -> None:
        from pipeline.target.model import check_loadable

        check_loadable(target)


ENGINE = Transformers()
