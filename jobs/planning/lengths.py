"""The lengths of answers and samples, from the data and the target's positions."""

import math

from jobs.inputs.target import SPARE_POSITIONS
from jobs.planning.choices import Choices
from jobs.planning.pricing import Pricer
from pipeline.data.chat.answering import SHORTEST_ANSWER
from pipeline.errors import require

ANSWER_LIMITS = ("decode.max_new_tokens", "regenerate.max_new_tokens")
MARGIN = 1.02  # as not every prompt is tokenised
ROUNDED_TO = 64


def answer_limits(pricer: Pricer, wanted: Choices) -> Choices:
    """Bring the longest answers down to what fits after a usual prompt."""
    most = _most_tokens(pricer)
    room = max(SHORTEST_ANSWER, most - math.ceil(pricer.workload.load(pricer.settings.data, most).prompt_tokens))
    return {key: min(wanted[key], room) for key in ANSWER_LIMITS if key in wanted}


def sample_lengths(pricer: Pricer, wanted: Choices) -> list[int]:
    """Return a length with room for a whole answer to every prompt, and then shorter ones, which leave some out."""
    most = _most_tokens(pricer)
    if not pricer.is_open("data.max_length"):
        return [most]
    estimate = pricer.price(wanted).estimate
    prompts = pricer.workload.prompt_lengths(most, estimate.answer_tokens)
    lengths = (ROUNDED_TO * math.ceil((MARGIN * tokens + estimate.longest_answer) / ROUNDED_TO) for tokens in prompts)
    return sorted({min(most, length) for length in lengths}, reverse=True)


def _most_tokens(pricer: Pricer) -> int:
    positions = pricer.target.max_position_embeddings - SPARE_POSITIONS
    require(
        positions > SHORTEST_ANSWER,
        f"The target has {pricer.target.max_position_embeddings} positions, too few for a prompt and its answer. "
        "Mend max_position_embeddings in its config.",
    )
    return positions if pricer.is_open("data.max_length") else min(positions, pricer.settings.data.max_length)
