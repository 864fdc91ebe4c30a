"""Draft and verify, in a batch that refills as sequences end. Without a drafter this is plain decoding."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import count

import numpy as np
import torch
from torch import Tensor

from pipeline.attention.cache import CacheStep, KVCache
from pipeline.decoding.grammar import GrammarCompiler
from pipeline.decoding.requests import DecodeOptions, Generation, Request
from pipeline.decoding.sequence import Sequence
from pipeline.decoding.target_cache import TargetCache, choose_cache
from pipeline.drafters.backbone import Drafter
from pipeline.drafters.proposing import ProposalHead
from pipeline.target.cpu_products import Product, product_with
from pipeline.target.model import TargetModel

PREFILL_TOKENS = 2048
FIRST_POSITIONS = 32  # of a cache, which grows from there


class Decoder:
    def __init__(self, target: TargetModel, after_pass: Callable[[], None] = lambda: None) -> None:
        self._target = target
        self._after_pass = after_pass
        self.make_cache = choose_cache(target)

    @cached_property
    def _grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self._target.spec)

    @cached_property
    def _head(self) -> Product:
        return product_with(self._target.vocabulary.head)

    def decode(
        self, requests: list[Request], options: DecodeOptions, drafter: Drafter | None = None
    ) -> list[Generation]:
        """Return the generations, in the order of the requests."""
        passes = self.passes(deque(requests), options, drafter)
        ended = {index: one for some in passes for index, one in some.items()}
        return [ended[index] for index in range(len(requests))]

    @torch.no_grad()
    def passes(
        self, waiting: deque[Request], options: DecodeOptions, drafter: Drafter | None = None
    ) -> Iterator[dict[int, Generation]]:
        """After each pass of the target, yield the generations that it has ended, by their requests' indices.

        Requests are taken from `waiting`, to which the caller may add between two passes.
        """
        proposals = drafter.config.proposals if drafter else 0
        lanes = options.batch_size
        caches = (self.make_cache(lanes, FIRST_POSITIONS), KVCache(lanes, FIRST_POSITIONS))
        batch = _Batch(self._target, self._head, drafter, *caches)
        indices: dict[Sequence, int] = {}
        admitted_count = count()
        while waiting or batch.sequences:
            if waiting and len(batch.sequences) < lanes:
                admitted = _take_equally_long(waiting, lanes - len(batch.sequences))
                sequences = [self._sequence(request, options, proposals) for request in admitted]
                indices.update(zip(sequences, admitted_count, strict=False))
                batch.admit(sequences, [request.input_ids for request in admitted])
            else:
                batch.run_round()
            ended = {indices.pop(sequence): sequence.generation for sequence in batch.sequences if sequence.done}
            batch.drop_finished()
            self._after_pass()
            yield ended

    def _sequence(self, request: Request, options: DecodeOptions, proposals: int) -> Sequence:
        matcher = self._grammars.matcher(request.grammar, request.thinking) if request.grammar else None
        return Sequence(request, options, self._target.spec.stop_ids, matcher, proposals)


def _take_equally_long(waiting: deque[Request], most: int) -> list[Request]:
    """Take the next request, and those behind it that can share its pass without padding."""
    taken = [waiting.popleft()]
    length = len(taken[0].input_ids)
    while waiting and len(taken) < min(most, PREFILL_TOKENS // length) and len(waiting[0].input_ids) == length:
        taken.append(waiting.popleft())
    return taken


class _Batch:
    """The running sequences. Sequence i uses lane i of both caches."""

    def __init__(
        self,
        target: TargetModel,
        head: Product,
        drafter: Drafter | None,
        target_cache: TargetCache,
        draft_cache: KVCache,
    ) -> None:
        self.sequences: list[Sequence] = []
        self._target = target
        self._drafter = drafter
        self._target_head = head
        self._head = ProposalHead(drafter, target.vocabulary, head) if drafter else None
        self._device = target.device
        self._target_cache = target_cache
        self._draft_cache = draft_cache

    def admit(self, sequences: list[Sequence], prompts: list[list[int]]) -> None:
        final_hidden = self._extend(torch.tensor(prompts, device=self._device), len(self.sequences), [0] * len(prompts))
        for sequence, row in zip(sequences, self._logits(final_hidden[:, -1]), strict=True):
            sequence.begin(row)
        self.sequences += sequences

    def run_round(self) -> None:
        anchors = [sequence.anchor for sequence in self.sequences]
        block = torch.tensor([sequence.generation.output_ids[-1:] for sequence in self.sequences], device=self._device)
        if self._drafter is not None and self._head is not None:
            block = self._propose(self._drafter, self._head, block, anchors)
        logits = self._logits(self._extend(block, 0, anchors))
        for sequence, rows in zip(self.sequences, logits, strict=True):
            sequence.verify(rows)

    def drop_finished(self) -> None:
        for lane in reversed(range(len(self.sequences))):
            if self.sequences[lane].done:
                last = self.sequences.pop()
                if lane < len(self.sequences):
                    self.sequences[lane] = last
                    self._target_cache.move(len(self.sequences), lane)
                    self._draft_cache.move(len(self.sequences), lane)

    def _propose(self, drafter: Drafter, head: ProposalHead, block: Tensor, anchors: list[int]) -> Tensor:
        """Extend the anchor tokens [B, 1] by K proposals, left to right."""
        vocabulary = self._target.vocabulary
        step = CacheStep(self._draft_cache, 0, np.array(anchors), drafter.config.block_size, self._device)
        hidden = drafter.draft(block[:, 0], step, vocabulary)
        scores_of = head.for_block(hidden)
        for slot in range(drafter.config.proposals):
            previous = block[:, -1]
            scores = scores_of(slot, previous)
            logit = drafter.confidence(hidden[:, slot], previous)
            confidences = [1.0] * len(block) if logit is None else logit.sigmoid().tolist()
            tokens = [
                [sequence.propose(row, confidence)]
                for sequence, row, confidence in zip(self.sequences, scores, confidences, strict=True)
            ]
            block = torch.cat([block, block.new_tensor(tokens)], 1)
        return block

    def _logits(self, final_hidden: Tensor) -> Tensor:
        return self._target.vocabulary.scale_and_cap(self._target_head(final_hidden))

    def _extend(self, tokens: Tensor, first_lane: int, starts: list[int]) -> Tensor:
        """Run the target on new tokens and give the drafter their features. Returns final hidden states."""
        taps = self._drafter.config.taps if self._drafter else ()
        features, final_hidden = self._target_cache.extend(tokens, first_lane, starts, taps)
        if self._drafter is not None:
            step = CacheStep(self._draft_cache, first_lane, np.array(starts), tokens.shape[1], self._device)
            self._drafter.remember(features, step)
        return final_hidden
