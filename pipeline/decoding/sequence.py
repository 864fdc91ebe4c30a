"""One sequence being decoded: it takes proposals, verifies them, and knows when to stop."""

from collections.abc import Collection

from torch import Tensor

from pipeline.decoding.grammar import Matcher
from pipeline.decoding.requests import DecodeOptions, Generation, Request, Round
from pipeline.decoding.sampling import Sampler
from pipeline.errors import require


class Sequence:
    def __init__(
        self,
        request: Request,
        options: DecodeOptions,
        stop_ids: Collection[int],
        matcher: Matcher | None,
        proposals: int,
    ) -> None:
        self.generation = Generation(accepted_counts=[0] * (proposals + 1) if proposals else [])
        self._prompt_length = len(request.input_ids)
        self._longest_answer = request.longest_answer(options)
        self._options = options
        self._stop_ids = stop_ids
        self._matcher = matcher
        self._sampler = Sampler(options.sampling, request.seed)
        self._block: list[tuple[int, Tensor | None]] = []  # each proposal, and the distribution that it came from
        self._block_closed = False
        self._walked = 0  # how many proposals the matcher has taken on trial

    @property
    def anchor(self) -> int:
        """The position of the newest token, which neither model has seen yet."""
        return self._prompt_length + len(self.generation.output_ids) - 1

    @property
    def done(self) -> bool:
        return self.generation.finished or len(self.generation.output_ids) >= self._longest_answer

    def propose(self, scores: Tensor, confidence: float) -> int:
        """Draw the block's next proposal from `scores` [V]. Past the block's end, the token is only filler."""
        self._block_closed |= confidence < self._options.confidence_threshold
        if self._block_closed:
            return 0
        matcher = self._matcher if self._options.mask_drafter else None
        if matcher is not None:
            scores = matcher.mask(scores)
            if not scores.isfinite().any():  # a drafter with few candidates may have no legal one
                self._block_closed = True
                return 0
        token, drawn_from = self._sampler.choose(scores)
        self._block.append((token, drawn_from))
        if matcher is not None:
            if matcher.advance(token):
                self._walked += 1
            self._block_closed = matcher.ended
        return token

    def begin(self, logits: Tensor) -> None:
        """Take the first token, from the prompt's last logits [V]."""
        token, _ = self._sampler.choose(self._legal(logits))
        self._commit(token)

    def verify(self, logits: Tensor) -> None:
        """Commit the accepted proposals and one token of the target's, given its logits [K + 1, V]."""
        if self._matcher is not None:
            self._matcher.rewind(self._walked)
        accepted = 0
        for (proposal, drawn_from), row in zip(self._block, logits, strict=False):
            token = self._sampler.verify(self._legal(row), proposal, drawn_from)
            self._commit(token)
            if token == proposal:
                accepted += 1
            if token != proposal or self.done:
                break
        else:
            self.begin(logits[accepted])
        if self.generation.accepted_counts:
            self.generation.rounds.append(Round([token for token, _ in self._block], accepted))
            self.generation.accepted_counts[accepted] += 1
        self._block = []
        self._block_closed = False
        self._walked = 0

    def _legal(self, logits: Tensor) -> Tensor:
        if self._matcher is None:
            return logits
        logits = self._matcher.mask(logits)
        require(logits.isfinite().any(), "The grammar reached a point where no token of the target fits. Loosen it.")
        return logits

    def _commit(self, token: int) -> None:
        self.generation.add([token])
        self.generation.finished = token in self._stop_ids
        if self._matcher is not None:
            self._matcher.advance(token)
