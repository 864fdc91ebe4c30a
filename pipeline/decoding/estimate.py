"""Estimate the accepted length without decoding, from the target's own answers.

The mean over uniform anchors runs high, because real rounds mostly start after a miss. So every position is scored,
and the estimate moves from anchor to anchor as a decoder would.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.blocks import Crop, Ints, MicroBatch, upload
from pipeline.drafters.backbone import Drafter
from pipeline.target.vocabulary import Vocabulary

CHUNK_BLOCKS = 64


def answer_crop(input_ids: Ints, prompt_length: int, reach: int | None) -> Crop:
    return Crop.around(input_ids, np.arange(len(input_ids)) >= min(prompt_length, len(input_ids) - 1), reach)


@dataclass(frozen=True)
class Answer:
    """A prompt and the target's own continuation: greedy, or sampled at temperature 1."""

    crop: Crop
    prompt_length: int
    sampled: bool
    features: Tensor  # [T, taps, H], of the crop's rows
    final_hidden: Tensor  # [T, H]


@torch.no_grad()
def expected_accepted_counts(drafter: Drafter, vocabulary: Vocabulary, answer: Answer) -> NDArray[np.float64]:
    """Return [K + 1]: the expected number of rounds that accept 0, 1, ..., K proposals."""
    proposals = drafter.config.proposals
    device = answer.features.device
    crop = answer.crop
    anchors = np.arange(answer.prompt_length, len(crop.input_ids) - 1)
    if len(anchors) == 0:
        return np.zeros(proposals + 1)
    batch = MicroBatch.of_sample(crop.input_ids, np.ones(len(crop.input_ids), bool), anchors, proposals).cropped(crop)
    hidden = drafter(batch, answer.features, vocabulary)
    teachers = upload(batch.slot_indices(proposals), device)
    ids = upload(batch.input_ids, device)
    chances = []
    for states, at in zip(hidden.split(CHUNK_BLOCKS), teachers.split(CHUNK_BLOCKS), strict=True):
        scores = drafter.scores(states, ids[at], vocabulary).float()
        if answer.sampled:
            first = int(at.min())
            last = int(at.max())
            log_p = vocabulary.teacher_logits(answer.final_hidden[first : last + 1]).float().log_softmax(-1)
            log_q = scores.log_softmax(-1).gather(-1, ids[at + 1, None])[..., 0]
            chances.append((log_q - log_p[at - first, ids[at + 1]]).exp().clamp(max=1))
        else:
            chances.append((scores.argmax(-1) == ids[at + 1]).float())
    return rounds_expected(torch.cat(chances).cpu().numpy() * batch.valid(proposals))


def rounds_expected(chances: NDArray[np.floating]) -> NDArray[np.float64]:
    """Turn the chances [A, K] of each proposal at consecutive anchors into expected counts of rounds [K + 1]."""
    anchors, proposals = chances.shape
    at_least = np.pad(np.pad(chances.astype(float).cumprod(1), ((0, 0), (1, 0)), constant_values=1), ((0, 0), (0, 1)))
    exactly = at_least[:, :-1] - at_least[:, 1:]
    reached = np.zeros(anchors + proposals + 1)
    reached[0] = 1
    for anchor in range(anchors):
        reached[anchor + 1 : anchor + proposals + 2] += reached[anchor] * exactly[anchor]
    return reached[:anchors] @ exactly
