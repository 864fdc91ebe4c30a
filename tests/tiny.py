"""The tiny golden target and its drafters, and builders for other small inputs."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from pipeline.blocks import Crop, MicroBatch
from pipeline.drafters.derive import derive_config
from pipeline.drafters.registry import build_drafter, drafter_types
from pipeline.serving.folder import read_drafter, write_drafter
from pipeline.target.spec import read_target
from pipeline.target.vocabulary import load_vocabulary

ROOT = Path(__file__).parents[1]
GOLDEN = ROOT / "tests" / "golden"
TARGET = GOLDEN / "target"
KINDS = sorted(config.kind for config in drafter_types())
GOLDEN_DRAFTS = sorted(path.name for path in (GOLDEN / "drafts").iterdir() if path.name.partition("-")[0] in KINDS)
CPU = torch.device("cpu")
SMALL = {"dspark": {"markov_rank": 8}, "dflash2": {"conv_group_size": 8, "selector_rank": 8, "selector_top_k": 4}}


@cache
def spec():
    return read_target(str(TARGET))


@cache
def vocabulary():
    return load_vocabulary(spec(), CPU, torch.float32)


@cache
def target():
    from pipeline.target.model import TargetModel

    return TargetModel(spec(), CPU, torch.float32)


def retrained(folder):
    """Write other weights of the same size over the folder's."""
    weights = {name: weight * 1.5 for name, weight in load_file(folder / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@cache
def decoder():
    from pipeline.decoding.decoder import Decoder

    return Decoder(target())


def golden_drafter(name):
    return read_drafter(str(GOLDEN / "drafts" / name), spec())


def golden_sequence():
    return load_file(GOLDEN / "sequence.safetensors")


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def prompts():
    return [row["input_ids"] for row in read_lines(GOLDEN / "prompts.jsonl")]


def make_config(kind="dflash", target_spec=None, **options):
    defaults = {"layers": 2, "proposals": 3, "mask_token_id": 47, "taps": [0, 2, 4], **SMALL.get(kind, {})}
    return derive_config(kind, target_spec or spec(), **{**defaults, **options})


def randomise(module, seed=0, spread=0.2):
    """Weights at one or zero would hide a doubled norm or an unused head."""
    random = torch.Generator().manual_seed(seed)
    for parameter in module.parameters():
        parameter.data += spread * torch.randn(parameter.shape, generator=random)
    return module


def random_drafter(kind="dflash", **options):
    return randomise(build_drafter(make_config(kind, **options)))


def saved_drafter(kind, folder):
    write_drafter(folder, random_drafter(kind), torch.float32)
    return folder


def random_batch(lengths=(13, 21, 6), anchors=5, proposals=3, seed=0, vocab=44):
    """Samples with gaps in their supervision, so that blocks of every valid length occur."""
    random = np.random.default_rng(seed)
    rows = []
    for length in lengths:
        supervised = random.random(length) < 0.85
        supervised[[0, 1, -2, -1]] = True
        candidates = np.flatnonzero(supervised[:-1] & supervised[1:])
        chosen = np.union1d(random.permutation(candidates)[: anchors - 1], candidates[-1:])
        rows.append(MicroBatch.of_sample(random.integers(0, vocab, length), supervised, chosen, proposals))
    return MicroBatch.join(rows)


def random_states(row, taps=3, hidden=32, seed=0):
    random = torch.Generator().manual_seed(seed)
    tokens = len(row.input_ids)
    return torch.randn(tokens, taps, hidden, generator=random), torch.randn(tokens, hidden, generator=random)


def whole_batch(input_ids, anchors, proposals):
    ids = np.array(input_ids)
    return MicroBatch.of_sample(ids, np.ones(len(ids), bool), np.array(anchors), proposals)


def whole_crops(*samples):
    return [Crop.whole(np.array(sample)) for sample in samples]


def block_logits(drafter, row, features, path=None, shared=None):
    """[A, K, V] as training computes them, with previous tokens teacher-forced."""
    shared = shared or vocabulary()
    previous = torch.tensor(row.input_ids[row.slot_indices(drafter.config.proposals)])
    return drafter.head_input(drafter(row, features, shared, path), previous, shared).logits(shared)


def words(random, count):
    return " ".join(f"w{index}" for index in random.integers(0, 44, count))


def chat_records(count=24, seed=0):
    random = np.random.default_rng(seed)
    return [
        {
            "messages": [
                {"role": "user", "content": words(random, random.integers(2, 8))},
                {"role": "assistant", "content": words(random, random.integers(4, 20))},
            ]
        }
        for _ in range(count)
    ]
