"""`blockdraft prepare`: tokenise the data into the cache that `train` reads, and show what is in it."""

import shutil
from itertools import groupby

import numpy as np
from rich.text import Text

from jobs.cli import main
from jobs.console import console, printable, say
from jobs.inputs import open_sources, open_target, prepare_sources
from jobs.outputs import output_dir, owned
from jobs.settings import Settings
from pipeline.data.prepared import Prepared
from pipeline.files import digest, write_json
from pipeline.target.spec import TargetSpec

SHOWN_CHARACTERS = 600


def _show_lengths(parts: list[Prepared]) -> None:
    lengths = np.concatenate([part.lengths() for part in parts])
    width = -(-(lengths.max() - lengths.min() + 1) // 8)
    counts = np.bincount((lengths - lengths.min()) // width)
    say("\nSample lengths, in tokens:")
    for index, count in enumerate(counts):
        low = lengths.min() + index * width
        say(f"{low:>7} to {low + width - 1:<7}{count:>9,} {'#' * int(np.ceil(40 * count / counts.max()))}")


def _show_sample(part: Prepared, target: TargetSpec) -> None:
    tokenizer, text = target.tokenizer(), Text()
    for supervised, run in groupby(zip(*part[0], strict=True), key=lambda pair: pair[1]):
        piece = printable(tokenizer.decode([int(token) for token, _ in run]))
        if len(piece) > SHOWN_CHARACTERS:
            piece = f"{piece[: SHOWN_CHARACTERS // 2]} ... {piece[-SHOWN_CHARACTERS // 2 :]}"
        text.append(f"[[{piece}]]" if supervised else piece, style="bold green" if supervised else "dim")
    say("\nThe first sample, with its supervised tokens in [[ ]]:")
    console.print(text)


def run(settings: Settings) -> None:
    sources, folder = (
        open_sources(settings, settings.data.path, "answers.jsonl"),
        output_dir(settings.output_dir, "prepare"),
    )
    target = open_target(settings)
    with owned(folder):
        parts = prepare_sources(settings, target, sources)
        fingerprints = [part.summary["fingerprint"] for part in parts]
        totals = ("truncated", "samples", "tokens", "supervised_tokens")
        reasons = dict.fromkeys(reason for part in parts for reason in part.tally.counts)
        summary = {
            "kept": sum(part.tally.kept for part in parts),
            "skipped": sum(part.tally.skipped for part in parts),
            **{name: sum(part.summary[name] for part in parts) for name in totals},
            "fingerprint": fingerprints[0] if len(parts) == 1 else digest(fingerprints),
            "skipped_by_reason": {
                reason: sum(part.tally.counts.get(reason, 0) for part in parts) for reason in reasons
            },
        }
        with (folder / "skipped.jsonl").open("wb") as skipped:
            for part in parts:
                with (part.folder / "skipped.jsonl").open("rb") as own:
                    shutil.copyfileobj(own, skipped)
        write_json(folder / "summary.json", summary)
    _show_lengths(parts)
    _show_sample(parts[0], target)
    say(f"\nThe summary and every skipped row are listed in {folder}")


if __name__ == "__main__":
    main("prepare")
