"""The model card. One that the user has edited is never written over."""

import json
import re
from itertools import count
from pathlib import Path
from typing import Any

from pipeline.files import digest, replacing
from pipeline.serving.commands import needs_model_package, serve_commands
from pipeline.training.checkpoint import RunState

CARD = "README.md"
TARGET = re.compile(r"works only with this target:\n\n    (.+)")
# A card of format 1 has no seal. It counts as unedited while it has this shape.
UNSEALED = re.compile(
    r"---\ntags: \[speculative-decoding, blockdraft\]\n---\n# A \w+ drafter\n\n"
    r"It proposes \d+ tokens a round, and works only with this target:\n\n    .+\n\n## Accepted length\n\n"
    r"(Not measured for this export\. `blockdraft eval` measures it\.|[\d.]+ ?(\([^)]*\))?, by real .+ engine\.)\n\n"
    r"## Serving\n\n(Install blockdraft beside SGLang first: it holds model code that this pair needs\.\n\n)?"
    r"SGLang:\n\n    (\S+ )?python -m sglang\.launch_server --model-path ('.+'|\S+) --speculative-algorithm \w+ "
    r"--speculative-draft-model-path ('.+'|\S+)\n\n"
    r"(vLLM:\n\n    vllm serve ('.+'|\S+) --speculative-config '\{.+\}'\n\n)?"
    r"## Recipe\n\nExported after step \d+\. The target and the data are given by hash\.\n\n"
    r"(    (target\.|data\.|eval\.|seed|train\.|drafter|schedule).*: .+\n)+"
)


def write_model_card(state: RunState, folder: Path, measured: dict[str, Any] | None = None) -> Path:
    """Write README.md, or a card beside it if it was edited, and return the file. `measured` is from `evaluate`."""
    file = folder / CARD
    spare_names = (f"README.new{number if number > 1 else ''}.md" for number in count(1))
    while file.exists() and not _is_unedited(file.read_text(encoding="utf-8", errors="replace")):
        file = folder / next(spare_names)
    text = _card(state, folder, measured)
    with replacing(file) as partial:
        partial.write_text(text + _seal(text), encoding="utf-8")
    return file


def target_on_card(folder: Path) -> str | None:
    file = folder / CARD
    found = TARGET.search(file.read_text(encoding="utf-8", errors="replace")) if file.is_file() else None
    return found[1] if found else None


def _seal(text: str) -> str:
    return f"<!-- blockdraft keeps this card if you edit it. {digest(text)[:16]} -->\n"


def _is_unedited(card: str) -> bool:
    text = card[: -len(_seal(""))]
    return card == text + _seal(text) or UNSEALED.fullmatch(card) is not None


def _card(state: RunState, folder: Path, measured: dict[str, Any] | None) -> str:
    config = state.config
    commands = serve_commands(state, folder)
    paragraphs = [
        f"---\ntags: [speculative-decoding, blockdraft]\n---\n# A {config.kind} drafter",
        f"It proposes {config.proposals} tokens a round, and works only with this target:",
        f"    {state.target_path}",
        "## Accepted length",
        _describe(measured) if measured else "Not measured for this export. `blockdraft eval` measures it.",
        "## Serving",
    ]
    if not commands:
        paragraphs.append("No serving engine computes this kind of drafter. `blockdraft eval` decodes with it.")
    elif needs_model_package(config, state.target_type, state.target_architecture):
        paragraphs.append("Install blockdraft beside SGLang first: it holds model code that this pair needs.")
    for engine, command in commands.items():
        paragraphs += [f"{engine}:", f"    {command}"]
    if "SGLang" in commands:
        paragraphs.append(
            "With a drafter, SGLang runs at most 48 requests at once, unless `--max-running-requests` says more."
        )
    paragraphs += [
        "## Recipe",
        f"Exported after step {state.step}. The target and the data are given by hash.",
        "\n".join(f"    {name}: {json.dumps(value)}" for name, value in state.identity.items()),
    ]
    return "\n\n".join(paragraphs) + "\n\n"


def _describe(measured: dict[str, Any]) -> str:
    interval = measured["accept_length_interval"]
    spread = f" (95% interval {interval[0]:.2f} to {interval[1]:.2f})" if interval else ""
    text = (
        f"{measured['accept_length']:.2f}{spread}, by real decoding of {measured['prompts']} prompts "
        f"at temperature {measured['temperature']:g} with the {measured['engine']} engine."
    )
    if measured["prompts_trained_on"]:
        text += f" The drafter was trained on {measured['prompts_trained_on']} of them, so expect less on new ones."
    return text
