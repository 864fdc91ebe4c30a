"""The report's sample answers, with each token marked by who wrote it."""

import json
from itertools import islice
from pathlib import Path
from typing import Any

SAMPLES = 4


def token_roles(generation: dict[str, Any]) -> list[str]:
    """Label each token: an `accepted` proposal, the target's token that `corrected` one, or the `target`'s own."""
    roles = ["target"]
    for one in generation["rounds"]:
        roles += ["accepted"] * one["accepted"]
        roles.append("corrected" if one["accepted"] < len(one["proposed"]) else "target")
    return (roles + ["target"] * len(generation["output_ids"]))[: len(generation["output_ids"])]


def _sample(generation: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    # A character may span tokens, so each piece is what a token adds to the text before it.
    ids = generation["output_ids"][:400]
    shown = ""
    pieces = []
    for index, role in enumerate(token_roles(generation)[: len(ids)]):
        text = tokenizer.decode(ids[: index + 1]).rstrip("\ufffd")
        pieces.append((role, text[len(shown) :]))
        shown = max(shown, text, key=len)
    prompt = tokenizer.decode(generation["input_ids"], skip_special_tokens=True)[-600:]
    return {"prompt": prompt, "pieces": pieces, "has_rounds": bool(generation["rounds"])}


def read_samples(generations: Path, tokenizer: Any) -> list[dict[str, Any]]:
    with generations.open(encoding="utf-8") as lines:
        return [_sample(json.loads(line), tokenizer) for line in islice(lines, SAMPLES)]
