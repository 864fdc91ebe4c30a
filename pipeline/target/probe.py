"""The start-up checks that what we take from a target is what the target computes."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from pipeline.blocks import Ints
from pipeline.errors import require
from pipeline.target.spec import TargetSpec

# Rounding grows on tokens that a model has never seen together, so the probe is ordinary text.
PROBE_TEXT = (
    "The ferry leaves the harbour at seven, and crosses the strait in about two hours. If the wind is strong, the "
    "captain waits until noon. A ticket costs 12 euros, so a family of four pays 48. Most passengers sit on deck, "
    "drink coffee, and watch the coast disappear behind them."
)
FEWEST_DISTINCT_TOKENS = 16
MOST_TOKENS = 64
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}
QUANTISED_TOLERANCE = 0.3  # an engine may round activations too, which the reference on a CPU does not
SHALLOW_LAYERS = 8  # past these, rounding adds up like a random walk, and a tap's tolerance grows with it
LOOSEST_TOLERANCE = 0.5
MOST_ROWS = 0.75
WRONG_LESSON = "A drafter trained on that would learn the wrong thing."


def probe_tokens(target: TargetSpec) -> Ints:
    ids = np.array(target.tokenizer().encode(PROBE_TEXT)[:MOST_TOKENS])
    if len(set(ids)) < FEWEST_DISTINCT_TOKENS:  # the tokenizer does not know English
        ids = np.arange(1, FEWEST_DISTINCT_TOKENS + 1) * 37 % target.vocab_size
    return ids[: target.max_position_embeddings // 2]


def typical_error(ours: Tensor, theirs: Tensor) -> float:
    """Return the relative error that three in four of the rows [T, n] stay within.

    One norm over all rows would not do. A few tokens have states hundreds of times the usual size, which round badly
    and hardly change from layer to layer: they would make rounding look large, and a wrong layer small.
    """
    ours = ours.float().cpu()
    theirs = theirs.float().cpu()
    errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-20)
    return float(errors.quantile(MOST_ROWS))


def logit_error(ours: Tensor, theirs: Tensor) -> float:
    """Compare logits or log-probabilities [T, n], which may differ by a constant in each row."""
    centred = [values.float() - values.float().mean(-1, keepdim=True) for values in (ours, theirs)]
    return typical_error(*centred)


def check_logits(ours: Tensor, theirs: Tensor, dtype: torch.dtype, what: str) -> None:
    error = logit_error(ours, theirs)
    require(
        error < TOLERANCE[dtype],
        f"{what} gives logits that differ from the target's own by {error:.1%}, so blockdraft cannot reproduce this "
        f"target. {WRONG_LESSON} Use a family listed in docs/targets.md.",
    )


def tap_tolerance(tap: int, dtype: torch.dtype, quantised: bool = False) -> float:
    shallow = QUANTISED_TOLERANCE if quantised else TOLERANCE[dtype]
    return min(shallow * max(1, (tap + 1) / SHALLOW_LAYERS) ** 0.5, LOOSEST_TOLERANCE)


def nearer_layer(states: Tensor, tap: int, reference: Tensor) -> int | None:
    """Return another layer whose output most rows of `states` [T, H] are nearer to. The embedding is layer -1.

    Deep in a model, neighbours differ by less than the tolerance. But rounding has no direction, so even where it is
    the larger, it leaves a row nearest to its own layer.
    """
    distances = torch.stack([(states.float().cpu() - output.float()).norm(dim=-1) for output in reference])
    nearer = ((distances < distances[tap + 1]).float().mean(1) >= MOST_ROWS).nonzero()[:, 0]
    return int(nearer[distances[nearer].median(1).values.argmin()]) - 1 if len(nearer) else None


def check_taps(
    features: Tensor, taps: Sequence[int], reference: Tensor | None, engine: str, quantised: bool = False
) -> list[int]:
    """Hold captured features [T, taps, H] against `first_layer_states`. Return the taps that those do not reach."""
    cure = f"{WRONG_LESSON} Try another target.engine, or fewer target.options."
    by_tap = dict(zip(taps, features.unbind(1), strict=True))
    for tap, states in by_tap.items():
        require(
            states.isfinite().all() and states.any(-1).all(),
            f"What the {engine} engine gives for layer {tap} is empty or not finite. {cure}",
        )
    for first, second in combinations(taps, 2):
        require(
            not torch.equal(by_tap[first], by_tap[second]),
            f"The {engine} engine gives the same states for layers {first} and {second}. {cure}",
        )
    if reference is None:
        return list(taps)
    reached = [tap for tap in taps if tap + 2 < len(reference)]  # with the layer after it
    for tap in reached:
        error = typical_error(by_tap[tap], reference[tap + 1])
        other = nearer_layer(by_tap[tap], tap, reference)
        hint = "" if other is None else f", and it is nearer to layer {other}'s"
        require(
            error < tap_tolerance(tap, features.dtype, quantised) and other is None,
            f"What the {engine} engine gives for layer {tap} is not that layer's output in Transformers: "
            f"they differ by {error:.1%}{hint}. {cure}",
        )
    return list(taps[len(reached) :])
