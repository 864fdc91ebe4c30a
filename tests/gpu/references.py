"""Plain attention and the dense head, in pieces that fit a GPU, and the bar that bf16 results must meet."""

from dataclasses import replace

import torch
from torch.utils.checkpoint import checkpoint

from pipeline.attention.dense import dense_mask, heads_first
from pipeline.losses.dense import dense_head
from pipeline.losses.head import HeadInput, HeadOutput

PIECES = 8  # of the head. At the recipes' shape, a piece's fp32 logits take 0.5 GB, and it holds about 14 such tensors
ROUNDING = 2**-8  # the most that rounding to bf16 changes a number, relative to its size
MULTIPLES = {"norm": 2, "largest": 4}  # the largest of millions of errors varies more than their norm


def _softmax_attention(query, key, value, hidden):
    """Keep the scores in fp32, as kernels do. Rounding them would make the bar five times as lenient."""
    scores = (query.float() @ key.float().mT * query.shape[-1] ** -0.5).masked_fill(hidden, -torch.inf)
    return scores.softmax(-1).to(value.dtype) @ value


def plain_attention(rule, batch, block_size, device):
    """Take one key head at a time. At the recipes' shape, its scores take 2 GB."""
    hidden = ~dense_mask(rule, batch, block_size, device)

    def attend(query, key, value, context_key, context_value):
        keys = heads_first(context_key, key)[0]
        values = heads_first(context_value, value)[0]
        groups = zip(heads_first(query)[0].chunk(len(keys)), keys, values, strict=True)
        mixed = [checkpoint(_softmax_attention, *group, hidden, use_reentrant=False) for group in groups]
        return torch.cat(mixed).transpose(0, 1).reshape(query.shape)

    return attend


def plain_head(inputs, batch, *rest):
    """Run the dense head on some blocks at a time. Its denominators are the step's, so the losses add up."""
    size = -(-len(batch.anchors) // PIECES)
    pieces = []
    for blocks in (slice(start, start + size) for start in range(0, len(batch.anchors), size)):
        latent = None if inputs.bias_latent is None else inputs.bias_latent[blocks]
        some = HeadInput(inputs.hidden[blocks], latent, inputs.bias_weight)
        their_batch = replace(batch, anchors=batch.anchors[blocks], valid_counts=batch.valid_counts[blocks])
        pieces.append(checkpoint(dense_head, some, their_batch, *rest, use_reentrant=False))
    return HeadOutput(
        sum(piece.loss for piece in pieces),
        {name: sum(piece.terms[name] for piece in pieces) for name in pieces[0].terms},
        *(
            torch.cat([getattr(piece, name) for piece in pieces])
            for name in ("overlap", "candidate_ids", "candidate_logits")
        ),
    )


def _errors(result, exact):
    difference = result.detach().float() - exact.detach()
    return {
        "norm": float(difference.norm() / exact.detach().norm()),
        "largest": float(difference.abs().max() / exact.detach().abs().max()),
    }


def assert_within_rounding(ours, plain, exact, record):
    """Hold each of our bf16 tensors against the reference in fp32, allowing a multiple of its own error in bf16.

    That error counts as one rounding at least, since a small tensor may be nearly exact by luck.
    """
    assert ours.keys() == exact.keys()
    figures = {}
    shares = {}
    for name in exact:
        assert ours[name].shape == exact[name].shape, name
        errors = _errors(ours[name], exact[name])
        for measure, own in _errors(plain[name], exact[name]).items():
            bar = MULTIPLES[measure] * max(own, ROUNDING)
            figures[f"{name}, {measure}"] = {"ours": errors[measure], "plain": own, "bar": bar}
            shares[f"{name}, {measure}"] = errors[measure] / bar
    record("errors", figures)
    beyond = {name: round(share, 2) for name, share in shares.items() if not share <= 1}  # which a NaN is too
    assert not beyond, f"errors beyond rounding, as multiples of their bars: {beyond}"
    record("headline", f"errors reach {max(shares.values()):.2f} of their bars")
