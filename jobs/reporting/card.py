"""The model card. One that the user has edited is never written over."""

import json
import textwrap
from itertools import count
from pathlib import Path

from huggingface_hub import ModelCardData

from actors.engines.registry import refusals, remarks, serve_commands
from pipeline.files import digest, replacing
from pipeline.hub import looks_like_hub_id
from pipeline.serving.figures import Measurement
from pipeline.serving.pair import Pair

CARD = "README.md"
TAG = "blockdraft"
SEAL = "<!-- blockdraft keeps this card if you edit it. "
LOCAL_TARGET = "YOUR_TARGET"  # stands on an uploaded card for a target that is not on the Hub


def write_model_card(pair: Pair, folder: Path, measured: Measurement | None = None) -> Path:
    """Write README.md, or a card beside it if it was edited, and return the file."""
    file = folder / CARD
    spare_names = (f"README.new{number if number > 1 else ''}.md" for number in count(1))
    while file.exists() and not _is_unedited(file.read_text(encoding="utf-8", errors="replace")):
        file = folder / next(spare_names)
    text = card_text(pair, str(folder), measured)
    with replacing(file) as partial:
        partial.write_text(sealed(text), encoding="utf-8")
    return file


def sealed(text: str) -> str:
    return f"{text}{SEAL}{digest(text)[:16]} -->\n"


def _is_unedited(card: str) -> bool:
    return card == sealed(card.rpartition(SEAL)[0])


def card_text(pair: Pair, draft: str, measured: Measurement | None, licence: str | None = None) -> str:
    """`draft` is the folder or the Hub id that the commands name."""
    config = pair.config
    metadata = ModelCardData(
        base_model=pair.target_path if looks_like_hub_id(pair.target_path) else None,
        license=licence,
        tags=["speculative-decoding", TAG],
    )
    paragraphs = [
        f"---\n{metadata.to_yaml()}\n---\n# A {config.kind} drafter",
        f"It proposes {config.proposals} tokens a round, and works only with this target:",
        _as_code(pair.target_path),
    ]
    if pair.draft_vocabulary:
        paragraphs.append(f"It proposes only the {pair.draft_vocabulary:,} tokens that the target's answers use most.")
    paragraphs += [
        "## Accepted length",
        _describe(measured) if measured else "Not measured for this export. `blockdraft eval` measures it.",
        "## Serving",
    ]
    for engine, command in serve_commands(pair, draft).items():
        paragraphs += [f"{engine}:", _as_code(command), remarks(pair)[engine]]
    paragraphs += [f"Not with {engine}. {reason}" for engine, reason in refusals(pair).items()]
    if pair.step is not None:
        paragraphs += [
            "## Recipe",
            f"Exported after step {pair.step}. The target and the data are given by hash.",
            _as_code("\n".join(f"{name}: {json.dumps(value)}" for name, value in pair.recipe.items())),
        ]
    return "\n\n".join(filter(None, paragraphs)) + "\n\n"


def _as_code(text: str) -> str:
    return textwrap.indent(text, "    ")


def _describe(measured: Measurement) -> str:
    interval = measured.accept_length_interval
    spread = f" (95% interval {interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
    text = (
        f"{measured.accept_length:.2f}{spread}, by real decoding of {measured.prompts} prompts "
        f"at temperature {measured.temperature:g} with the {measured.engine} engine."
    )
    if measured.prompts_trained_on:
        text += f" The drafter was trained on {measured.prompts_trained_on} of them, so expect less on new ones."
    speeds = [f"{one.speedup:.2f} times with {one.concurrency}" for one in measured.speed]
    if speeds:
        text += f"\n\nSpeed against plain decoding there, by the number of requests at once: {', '.join(speeds)}."
    return text
