"""What would make a drafter better, and why its outputs may differ from plain decoding's."""

import numpy as np

from pipeline.decoding.statistics import Score
from pipeline.serving.figures import Measurement

NOTICEABLE = 0.02  # a relative change in the held-out score
MANY_EPOCHS = 4
FEWEST_SCORES = 3


def training_advice(scores: list[Score], epochs: float, is_unseen: bool) -> str:
    """Read the held-out curve. A falling rate lifts its last stretch in any run, so the stretch before counts too."""
    if not is_unseen:
        return (
            "The scores include prompts that were trained on, so they cannot tell whether more data or more steps "
            "would help. Give the next run more conversations, or unseen prompts as eval.path."
        )
    if len(scores) < FEWEST_SCORES:
        return (
            "The run has too few scores to tell whether more data or more steps would help. "
            f"That takes {FEWEST_SCORES}: see eval.every and eval.prompts."
        )
    lengths = [score.accept_length for score in scores]
    halfway = lengths[(len(lengths) - 1) // 2]
    gain = lengths[-1] / halfway - 1
    count = np.format_float_positional(epochs, precision=2, fractional=False, trim="-")
    passes = f"{count} pass{'' if count == '1' else 'es'} over the data"
    if max(lengths) < 1 + NOTICEABLE:
        return (
            f"The score stayed at {lengths[-1]:.2f} through {passes}: almost no proposal is accepted on unseen "
            "prompts. The run gives no sign that more steps would help. Check that the answers are the target's own, "
            "and that the prompts are like those it is scored on, and add data."
        )
    if lengths[-1] < (1 - NOTICEABLE) * max(lengths):
        best = scores[lengths.index(max(lengths))].step
        return f"The score was higher at step {best} than at the end. More data would help, and more steps would not."
    if gain < NOTICEABLE:
        return f"The score has levelled off after {passes}. More steps would add little: add data, or layers."
    rise = f"The score rose by {gain:.0%} over the second half of the run, in {passes}."
    if epochs > MANY_EPOCHS:
        return f"{rise} More steps would help, and new data would help more than further passes."
    return f"{rise} More steps would help, even on the same data."


def difference_advice(measured: Measurement) -> str | None:
    """Explain outputs that differ from plain decoding's."""
    if measured.temperature:
        return "When sampling, outputs follow the target's distribution exactly, and so differ from run to run."
    if measured.dtype == "bfloat16":
        return (
            "In bf16, an output may differ from plain decoding's, and be just as much the target's own. Verifying a "
            "block adds numbers in another order than decoding one token does, as does any other batch size. Where "
            "two tokens are nearly tied, the rounding picks the other, and the answers part there."
        )
    if measured.identical_to_plain is False:
        return "In fp32, outputs differ only at a near-exact tie. If more than a few do, do not deploy this pair."
    return None
