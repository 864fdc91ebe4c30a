"""Exports of earlier releases: only their cards say where they come from, and the first release's have no seal."""

import json
import re
import shlex
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from jobs.reporting.card import CARD, LOCAL_TARGET, Subject, is_unedited, sealed, text_of
from pipeline.files import replacing
from pipeline.serving.origin import Origin

TARGET_ON_CARD = re.compile(r"works only with this target:\n\n    (.+)")
DRAFT_ON_CARD = re.compile(r"""--speculative-draft-model-path ((?:'[^']*'|"'"|[\w@%+=:,./-])+)""")
RECIPE_ON_CARD = re.compile(r"Exported after step (\d+)\. .*\n\n((?:    .+\n)+)")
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
        if UNEDITED.fullmatch(text := text_of(file)):
            with replacing(file) as partial:
                partial.write_text(sealed(text), encoding="utf-8")


def is_users_card(file: Path) -> bool:
    text = text_of(file)
    return bool(text) and not is_unedited(text) and not UNEDITED.fullmatch(text)


def subject_by_text(drafter: Path, present: Subject, step: int | None) -> Subject:
    """A card without the comment says what it was written for only by its step and its commands."""
    said = with_card(Origin(), drafter)
    draft = DRAFT_ON_CARD.search(text_of(drafter / CARD))
    return Subject(
        drafter=present.drafter if said.step in (None, step) else "",
        draft=shlex.split(draft[1])[0] if draft else present.draft,
        targets=[said.target] if said.target else [],
    )


def target_on_card(drafter: Path) -> str | None:
    """The first release's exports name their target only there."""
    found = TARGET_ON_CARD.search(text_of(drafter / CARD))
    return found[1] if found and found[1] != LOCAL_TARGET else None


def with_card(origin: Origin, drafter: Path) -> Origin:
    """Add what the card says to an origin from a config.json that has no fingerprint."""
    origin = replace(origin, target=origin.target or target_on_card(drafter))
    found = RECIPE_ON_CARD.search(text_of(drafter / CARD))
    if found is None:
        return origin
    recipe = {}
    for line in found[2].splitlines():
        key, _, value = line.strip().partition(": ")
        with suppress(ValueError):  # the user's edit
            recipe[key] = json.loads(value)
    return replace(origin, step=int(found[1]), recipe=recipe, target_fingerprint=recipe.get("target.path"))
