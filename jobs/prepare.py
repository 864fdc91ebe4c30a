"""`blockdraft prepare`: tokenise the data into the cache that `train` reads, and show what is in it."""

import json
import math
import shutil
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from rich.text import Text

from jobs.config.loading import Invocation
from jobs.config.saving import save_config
from jobs.inputs.sources import data_sources, outputs_but_answers, prepare_sources, skipped_by_reason
from jobs.inputs.target import as_served, open_target
from jobs.launch.cli import main
from jobs.reporting.console import console, printable, say
from pipeline.data.chat.template import ChatFormat
from pipeline.data.prepared import TOTALS, Prepared
from pipeline.data.reading.columns import Columns
from pipeline.data.reading.sources import Source
from pipeline.files import digest, replacing, write_json

SHOWN_CHARACTERS = 600
BINS = 8
BAR_WIDTH = 40


def run(invocation: Invocation) -> dict[str, Any]:
    settings = invocation.settings
    folder = invocation.folder
    sources = data_sources(settings.data, "answers.jsonl", outputs_but_answers())
    target = as_served(open_target(settings.target, with_weights=False), settings)
    chat = ChatFormat(target, settings.data.template_options)
    _show_template(chat)
    parts = prepare_sources(settings.data, target, sources, chat.date)
    save_config(settings, folder, "prepare")
    summary = _summarise(parts)
    with replacing(folder / "skipped.jsonl") as file, file.open("wb") as skipped:
        for part in parts:
            with (part.folder / "skipped.jsonl").open("rb") as own:
                shutil.copyfileobj(own, skipped)
    previews = _previews(sources, parts, chat, settings.data.columns)
    _write_preview(islice(previews, settings.data.preview), folder / "preview.jsonl")
    write_json(folder / "summary.json", summary)
    _show_lengths(parts)
    _show_sample(next(part for part in parts if len(part)), chat)
    say(f"\nThe summary and every skipped record are listed in {folder}")
    return summary


def _show_template(chat: ChatFormat) -> None:
    if not chat.tokenizer.chat_template:
        say("The target has no chat template, so a reply follows its prompt on the next line.")
        return
    say("The target's chat template:")
    for finding in chat.conventions.findings():
        say(f"  {finding}")
    if chat.is_dated:
        say(f"  It writes the date, which is {chat.date}. A run keeps the one that it began on.")


def _previews(
    sources: list[Source], parts: list[Prepared], chat: ChatFormat, columns: Columns
) -> Iterator[dict[str, Any]]:
    """Yield the very samples that are trained on, each with its record's place."""
    for source, part in zip(sources, parts, strict=True):
        skipped = {json.loads(line)["where"] for line in (part.folder / "skipped.jsonl").read_bytes().splitlines()}
        kept = (record for record in source.records(columns) if record.where not in skipped)
        for number, record in enumerate(kept):
            for sample in range(*np.searchsorted(part.records, [number, number + 1])):
                input_ids, loss_mask = part[sample]
                yield {
                    "where": record.where,
                    "input_ids": input_ids.tolist(),
                    "loss_mask": loss_mask.astype(int).tolist(),
                    "text": chat.tokenizer.decode(input_ids.tolist()),
                }


def _write_preview(samples: Iterator[dict[str, Any]], path: Path) -> None:
    with replacing(path) as file, file.open("w", encoding="utf-8") as lines:
        lines.writelines(json.dumps(sample) + "\n" for sample in samples)
    if path.stat().st_size == 0:
        path.unlink()


def _summarise(parts: list[Prepared]) -> dict[str, Any]:
    fingerprints = [part.summary["fingerprint"] for part in parts]
    return {
        "kept": sum(part.tally.kept for part in parts),
        "skipped": sum(part.tally.skipped for part in parts),
        **{name: sum(part.summary[name] for part in parts) for name in TOTALS},
        "fingerprint": fingerprints[0] if len(parts) == 1 else digest(fingerprints),
        "skipped_by_reason": skipped_by_reason(part.tally for part in parts),
    }


def _show_lengths(parts: list[Prepared]) -> None:
    lengths = np.concatenate([part.lengths() for part in parts])
    shortest = lengths.min()
    width = math.ceil((lengths.max() - shortest + 1) / BINS)
    counts = np.bincount((lengths - shortest) // width)
    say("\nSample lengths, in tokens:")
    for index, count in enumerate(counts):
        low = shortest + index * width
        bar = "#" * math.ceil(BAR_WIDTH * count / counts.max())
        say(f"{low:>7} to {low + width - 1:<7}{count:>9,} {bar}")


def _show_sample(part: Prepared, chat: ChatFormat) -> None:
    input_ids, loss_mask = part[0]
    text = Text()
    for supervised, places in groupby(range(len(input_ids)), key=lambda place: loss_mask[place]):
        piece = printable(chat.tokenizer.decode(input_ids[list(places)].tolist()))
        if len(piece) > SHOWN_CHARACTERS:
            piece = f"{piece[: SHOWN_CHARACTERS // 2]} ... {piece[-SHOWN_CHARACTERS // 2 :]}"
        if supervised:
            text.append(f"[[{piece}]]", style="bold green")
        else:
            text.append(piece, style="dim")
    say("\nThe first sample, with its supervised tokens in [[ ]]:")
    console.print(text)


if __name__ == "__main__":
    main("prepare")
