"""Model cards of the first release, which have no seal."""

import re
from pathlib import Path

from jobs.reporting.card import CARD, LOCAL_TARGET, sealed
from pipeline.files import replacing

TARGET_ON_CARD = re.compile(r"works only with this target:\n\n    (.+)")
UNEDITED = re.compile(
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


def seal_cards(folder: Path) -> None:
    """Seal those that still have the shape that they were written in, so that they count as unedited."""
    for file in (folder / CARD, folder / "draft" / CARD):
        if UNEDITED.fullmatch(text := _card_text(file)):
            with replacing(file) as partial:
                partial.write_text(sealed(text), encoding="utf-8")


def target_on_card(drafter: Path) -> str | None:
    """Its exports name their target only there."""
    found = TARGET_ON_CARD.search(_card_text(drafter / CARD))
    return found[1] if found and found[1] != LOCAL_TARGET else None


def _card_text(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""
