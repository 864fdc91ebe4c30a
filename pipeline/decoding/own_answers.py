"""The target's own answers, with their states, from which the accepted length is estimated."""

from dataclasses import replace

import numpy as np

from pipeline.decoding.decoder import Decoder
from pipeline.decoding.estimate import Answer, answer_crop
from pipeline.decoding.requests import DecodeOptions, Request
from pipeline.decoding.sampling import Sampling
from pipeline.target.model import TargetModel


def own_answers(
    model: TargetModel,
    decoder: Decoder,
    taps: tuple[int, ...],
    requests: list[Request],
    options: DecodeOptions,
    reach: int | None = None,
) -> dict[str, list[Answer]]:
    """Generate the target's "greedy" and "sampled" answers, without any grammar."""
    answers: dict[str, list[Answer]] = {"greedy": [], "sampled": []}
    requests = [replace(request, grammar=None) for request in requests]
    for name, temperature in (("greedy", 0.0), ("sampled", 1.0)):
        generations = decoder.decode(requests, replace(options, sampling=Sampling(temperature)))
        for request, generation in zip(requests, generations, strict=True):
            ids = np.array(request.input_ids + generation.output_ids)
            crop = answer_crop(ids, len(request.input_ids), reach)
            states = model.capture(ids, taps, crop.positions())
            answers[name].append(Answer(crop, len(request.input_ids), temperature > 0, *states))
    return answers
