"""What lookup already gets on the target's answers, which is the mark for a drafter to beat."""

import math

import numpy as np

from pipeline.data.prepared import Prepared
from pipeline.data.sampling.split import prompts_in
from pipeline.decoding.lookup import replay_lookup
from pipeline.decoding.statistics import acceptance
from pipeline.serving.figures import Acceptance

SAMPLES = 200  # of each source


def lookup_on_answers(sources: list[Prepared], proposals: int) -> Acceptance:
    """Replay it on the last reply of samples from all over the data."""
    counts = []
    for source in sources:
        for number in range(0, len(source), max(1, math.ceil(len(source) / SAMPLES))):
            input_ids, supervised = source[number]
            prompt = prompts_in(input_ids, supervised)[-1]
            answer = input_ids[len(prompt) : np.flatnonzero(supervised)[-1] + 1]
            counts.append(replay_lookup(prompt.tolist(), answer.tolist(), proposals))
    return acceptance(counts)
