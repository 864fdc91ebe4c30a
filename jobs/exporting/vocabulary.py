"""`export.draft_vocabulary`: keep the tokens that the target's answers use most."""

import numpy as np
import torch

from actors.engines.registry import refusals, serve_commands
from jobs.reporting.console import say
from pipeline.blocks import Ints
from pipeline.drafters.backbone import Drafter
from pipeline.drafters.config import DrafterConfig
from pipeline.errors import require
from pipeline.serving.pair import Pair
from pipeline.target.spec import TargetSpec
from pipeline.target.vocabulary import load_vocabulary


def check_draft_vocabulary(size: int | None, config: DrafterConfig, target: TargetSpec) -> None:
    if size is None:
        return
    require(
        len(target.stop_ids) < size < target.vocab_size,
        f"export.draft_vocabulary is {size}, and the target has {target.vocab_size} tokens, of which "
        f"{len(target.stop_ids)} end an answer. Set it between those, or leave it unset.",
    )
    require(
        config.can_keep_tokens,
        f"No engine serves a {config.kind} drafter with a smaller vocabulary. Leave export.draft_vocabulary unset.",
    )
    pair = Pair.of_target(config, target, size)
    reasons = " ".join(f"{engine}: {reason}" for engine, reason in refusals(pair).items())
    require(serve_commands(pair, ""), f"No engine would serve this. {reasons} Leave export.draft_vocabulary unset.")


def keep_frequent_tokens(drafter: Drafter, size: int, target: TargetSpec, counts: Ints) -> None:
    kept = np.sort(target.by_frequency(counts)[:size])
    drafter.keep_tokens(torch.from_numpy(kept), load_vocabulary(target, torch.device("cpu"), torch.float32))
    say(f"The drafter keeps {size:,} tokens, which make up {counts[kept].sum() / counts.sum():.1%} of the answers.")
