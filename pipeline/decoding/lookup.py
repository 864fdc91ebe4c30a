"""Lookup, the drafter that costs nothing: it proposes what followed the latest tokens earlier in the request."""

from collections.abc import Sequence

# The lengths of the match, in tokens.
SHORTEST = 1
LONGEST = 4


def replay_lookup(prompt: Sequence[int], answer: Sequence[int], proposals: int) -> list[int]:
    """Count the rounds that lookup takes through this answer, by their accepted proposals. This needs no model.

    As in vLLM, the longest match wins, and of those the earliest. A step without a match accepts nothing.
    """
    tokens = (*prompt, *answer)
    first_ends: dict[tuple[int, ...], int] = {}
    counts = [0] * (proposals + 1)
    indexed = 0
    known = len(prompt) + 1  # the first token comes with the prompt
    while known < len(tokens):
        for end in range(indexed + 1, known):
            for match in _matches(tokens, end):
                first_ends.setdefault(match, end)
        indexed = known - 1
        start = next((first_ends[match] for match in _matches(tokens, known) if match in first_ends), known)
        block = tokens[start : min(start + proposals, known)]
        pairs = list(zip(block, tokens[known : known + proposals], strict=False))
        accepted = next((slot for slot, (proposed, true) in enumerate(pairs) if proposed != true), len(pairs))
        counts[accepted] += 1
        known += accepted + 1
    return counts


def _matches(tokens: tuple[int, ...], end: int) -> list[tuple[int, ...]]:
    """Return the runs of tokens that end here, from the longest on."""
    return [tokens[end - size : end] for size in range(min(LONGEST, end), SHORTEST - 1, -1)]
