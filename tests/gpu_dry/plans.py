"""Plan for each target's config in a folder, and hold each plan that fits against a trace of its trainer.

python -m tests.gpu_dry.plans FOLDER [key=value ...]
"""

import contextlib
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from actors.runtime.cluster import connected
from jobs.inputs.sources import longest_sample
from jobs.launch import cli
from jobs.launch.quiet import quieten
from jobs.resolving.drafter import choose_drafter
from pipeline.target.config import read_config
from pipeline.target.spec import describe
from tests import runs
from tests.gpu_dry.held import bytes_per_parameter
from tests.gpu_dry.trace import largest_micro_batches, meta_as_gpu, meta_model, trace_step

MACHINES = (("rtx4090", 1), ("h100", 8), ("h200", 16))
CARD_MIB = {"rtx4090": 24_564, "h100": 81_559, "h200": 143_771}  # as nvidia-smi gives them
USABLE = 0.9
known_peaks = {}


def traced_peak(config, settings, longest):
    """Return the parameters, and the most that any micro-batch takes in any stage, with the next one's states."""
    train = settings.train
    sizes = (config.hidden_size, config.intermediate_size, config.num_attention_heads, config.num_key_value_heads)
    own = [getattr(config, name) for name in config.own_options()]
    shape = (config.kind, config.vocab_size, *sizes, config.head_dim, len(config.taps), config.block_size, config.rules)
    caps = (train.row_tokens, train.row_blocks, train.anchors, longest, train.activation_checkpointing, train.compile)
    key = repr((shape, own, caps, train.head_coverage, settings.schedule))
    if key not in known_peaks:
        frequent = None if train.head_coverage is None else np.arange(config.vocab_size // 2)  # the most that it keeps
        with meta_as_gpu(dynamic=False):  # which compiles sooner
            model = meta_model(config, settings, frequent)
            peak = max(
                trace_step(model, batch, stage, whole_head).peak_bytes
                for batch in largest_micro_batches(train, longest)
                for stage in settings.schedule.stages.values()
                for whole_head in {True, frequent is None}
            )
        rows = 2 * config.vocab_size + (0 if frequent is None else len(frequent))
        rows += max(train.row_tokens, longest) * (len(config.taps) + 1)
        known_peaks[key] = sum(one.numel() for one in model.parameters()), peak + 2 * rows * config.hidden_size
    return known_peaks[key]


def check_plan(target, gpu, gpus, overrides, held, folder):
    """Return the trainer's planned and traced GB and the limit, or None for a job that does not fit."""
    words = [f"target.path={target}", f"output_dir={folder}", f"plan.gpu={gpu}", f"plan.gpus={gpus}", *overrides]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        cli.run("plan", words)
    account = json.loads((folder / "plan.json").read_text())
    if not account["fits"]:
        return None
    settings = runs.settings("--config-dir", str(folder), "--config-name", "recipe")
    spec = describe(read_config(target, False), str(target))
    parameters, peak = traced_peak(choose_drafter(settings, spec), settings, longest_sample(settings.data, spec))
    traced = (parameters * held(settings.cluster.trainers) + peak) / 1e9
    engine = account["memory_gb"]["beside_trainer"] if settings.cluster.share_gpu else 0
    return account["memory_gb"]["trainer"], traced, USABLE * CARD_MIB[gpu] * 2**20 / 1e9 - engine


def main(configs, *overrides):
    quieten()
    broken = 0
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        with connected("local", store_gb=1):
            held = bytes_per_parameter(scratch)
        for file in sorted(Path(configs).glob("*.json")):
            target = scratch / file.stem
            target.mkdir()
            shutil.copyfile(file, target / "config.json")
            for gpu, gpus in MACHINES:
                verdict = "does not fit"
                if figures := check_plan(target, gpu, gpus, overrides, held, scratch / f"{file.stem}-{gpu}"):
                    planned, traced, limit = figures
                    is_broken = traced > min(planned, limit)
                    broken += is_broken
                    verdict = (
                        f"planned {planned:.1f} GB, traced {traced:.1f}, limit {limit:.1f}" + is_broken * " BROKEN"
                    )
                print(f"{file.stem}, {gpus} x {gpu}: {verdict}", flush=True)
    print(f"Broken plans: {broken}")
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
