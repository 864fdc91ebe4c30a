"""Train several drafters or schedules on one budget and two seeds, and print a table of docs/results.md.

    python -m benchmarks.compare_recipes schedules|drafters data.path=ANSWERS eval.path=QUESTIONS [key=value...]

All drafters are scored on the same answers of the target, by the estimate that `train` uses for its held-out scores.
"""

import json
import sys
from contextlib import redirect_stdout

import numpy as np
import torch

from actors.runtime.cluster import connected
from jobs.inputs.prompts import PromptReader, decode_options
from jobs.inputs.sources import CORPUS, eval_sources
from jobs.inputs.target import open_target
from jobs.launch import cli
from jobs.launch.running import read_invocation
from pipeline.decoding.decoder import Decoder
from pipeline.decoding.estimate import expected_accepted_counts
from pipeline.decoding.own_answers import own_answers
from pipeline.decoding.statistics import acceptance
from pipeline.drafters.derive import default_taps
from pipeline.files import write_json
from pipeline.serving.folder import read_drafter
from pipeline.target.model import TargetModel

# Each comparison's budget, and its drafters with their schedules.
COMPARISONS = {
    "schedules": (
        [
            *("train.steps=400", "train.anchors=20", "train.learning_rate=0.002", "drafter.proposals=3"),
            "drafter.intermediate_size=256",
        ],
        [("dfly", "lk"), ("dfly", "lk_then_e2e")],
    ),
    "drafters": (
        [
            *("train.steps=100", "train.anchors=32", "train.learning_rate=0.002", "drafter.layers=1"),
            *("drafter.proposals=3", "train.rate_schedule=cosine", "train.head_coverage=null"),
            "train.narrow_correction=false",
        ],
        [*((kind, "lk_then_e2e") for kind in ("dflash", "dspark", "dflash2", "dfly")), ("dfly", "ce")],
    ),
}
SEEDS = (0, 1)


def cell(by_seed: list[list[list[float]]]) -> str:
    pooled = acceptance(np.sum(by_seed, 0).tolist())
    seeds = ", ".join(f"{acceptance(counts).accept_length:.3f}" for counts in by_seed)
    low, high = pooled.accept_length_interval or (np.nan, np.nan)
    return f"{pooled.accept_length:.2f} ({low:.2f} to {high:.2f}) | {seeds}"


def main(comparison: str, *overrides: str) -> None:
    budget, recipes = COMPARISONS[comparison]
    job = read_invocation("comparison", overrides)
    settings = job.settings
    target = open_target(settings.target)
    sources = eval_sources(settings.eval.path or str(CORPUS / "held-out.jsonl"), settings.data.encoding)
    reader = PromptReader(settings.data, settings.decode, target, settings.seed)
    (requests,) = map(reader.requests, reader.prompt_sets(sources, settings.eval.prompts).values())
    model = TargetModel(target, torch.device("cpu"), torch.float32)
    answers = own_answers(model, Decoder(model), default_taps(target.depth), requests, decode_options(settings.decode))

    def scores(kind: str, schedule: str, seed: int) -> dict[str, list[list[float]]]:
        folder = job.folder / comparison / f"{kind}-{schedule}-{seed}"
        if not (folder / "scores.json").exists():
            own = [f"drafter={kind}", f"schedule={schedule}", f"seed={seed}", f"output_dir={folder}", "eval.prompts=0"]
            with redirect_stdout(sys.stderr):
                cli.run("train", [*budget, *overrides, *own, "wandb.mode=disabled"])
            drafter = read_drafter(str(folder / "draft"), target)
            counts = {
                name: [expected_accepted_counts(drafter, model.vocabulary, answer).tolist() for answer in group]
                for name, group in answers.items()
            }
            write_json(folder / "scores.json", counts)
        return json.loads((folder / "scores.json").read_text())

    print("| Drafter | Schedule | Greedy | By seed | Temperature 1 | By seed |\n" + "|---" * 6 + "|")
    with connected(settings.cluster.address):
        for kind, schedule in recipes:
            by_seed = [scores(kind, schedule, seed) for seed in SEEDS]
            cells = (cell([one[name] for one in by_seed]) for name in answers)
            print(f"| `{kind}` | `{schedule}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
