"""Folders of the first release, which have no record of their owners, and its model cards, which have no seal."""

import re
from pathlib import Path

from pipeline.files import object_in, replacing
from jobs.reporting.card import CARD, LOCAL_TARGET, sealed
from pipeline.serving.folder import is_our_export

LONGEST_SUMMARY = 2**24  # bytes
# Files that it never wrote, so that they are the user's in such a folder.
NOT_YET_WRITTEN = ("preview.jsonl",)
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


def is_written_by(command: str, folder: Path) -> bool:
    """Tell a command's folder by its content."""
    match command:
        case "train":
            has_id = re.fullmatch(rb"[0-9a-f]{12}", _start_of(folder / ".run-id", 64))
            return bool(has_id) or any(_has_keys(file, "sha256", "state") for file in folder.glob("checkpoints/*/state.json"))
        case "eval":
            return _has_keys(folder / "summary.json", "accept_length", "batched", "sets")
        case "prepare":
            return _has_keys(folder / "summary.json", "fingerprint", "supervised_tokens")
        case "regenerate":
            return _start_of(folder / ".journal.jsonl", 64).startswith(b'{"format": ')
        case "bench":
            return _has_keys(folder / "bench.json", "head_speedup", "parts")
    return command == "export" and is_our_export(folder)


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
    return _start_of(file, LONGEST_SUMMARY).decode(errors="replace")


def _start_of(file: Path, length: int) -> bytes:
    if not file.is_file():
        return b""
    with file.open("rb") as opened:
        return opened.read(length)


def _has_keys(file: Path, *keys: str) -> bool:
    return object_in(_start_of(file, LONGEST_SUMMARY)).keys() >= set(keys)
