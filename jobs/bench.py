"""`blockdraft bench`: time and memory of a training step, beside a dense baseline and the bare matrix products."""

from dataclasses import replace
from typing import Any

import torch

from actors.capture_bench import measure_capture
from actors.runtime.cluster import connected
from actors.runtime.gpus import check_driver
from actors.stream_bench import measure_stream
from jobs.config.loading import Invocation
from jobs.config.saving import save_config
from jobs.config.schema import BenchSettings
from jobs.launch.cli import main
from jobs.reporting.console import console, say
from jobs.reporting.outcome import report_loss
from pipeline.bench.rounds import measure_rounds
from pipeline.bench.shapes import SHAPES, Problem, Shape
from pipeline.bench.suite import run_suite, table
from pipeline.errors import require
from pipeline.files import write_json

STREAM_TOKENS = 4096
STREAM_FIGURES = (
    "Stream: {gb_per_second:.1f} GB/s, beside {copy_gb_per_second:.1f} GB/s for a plain copy. "
    "The store held at most {peak_rows_in_store:.1f} micro-batches, with a window of {window}."
)
ROUND_FIGURES = (
    "Round: proposing with DFly costs {dfly_ratio:.2f} times as much as with DSpark if its correction is narrow, "
    "and {dfly_wide_ratio:.2f} times if it is wide."
)
CAPTURE_FIGURES = (
    "Capture: moving a micro-batch from the engine to the object store takes as much processor time as "
    "{copies_worth:.1f} plain copies, "
    "which allows {tokens_per_second:,.0f} tokens a second."
)


def run(invocation: Invocation) -> dict[str, Any]:
    settings = invocation.settings
    folder = invocation.folder
    bench = settings.bench
    cluster = settings.cluster
    if cluster.device != "cpu":
        check_driver()
    on_gpu = cluster.device == "cuda" or (cluster.device == "auto" and torch.cuda.is_available())
    require(torch.cuda.is_available() or not on_gpu, "cluster.device is cuda, but torch sees no GPU. Set it to cpu.")
    shape = _shape(bench, on_gpu)
    save_config(settings, folder, "bench")
    device = torch.device("cuda" if on_gpu else "cpu")
    with console.status("Measuring"):
        report = run_suite(shape, device, bench.parts, bench.repeats, bench.baseline)
        if report["parts"]:
            say(table(report))
        if "round" in bench.parts:
            report["round"] = measure_rounds(Problem(shape, device), bench.repeats)
            say(ROUND_FIGURES.format(**report["round"]))
        for part, measure, figures in (
            ("stream", measure_stream, STREAM_FIGURES),
            ("capture", measure_capture, CAPTURE_FIGURES),
        ):
            if part in bench.parts:
                with connected(cluster.address, cluster.store_gb, report_loss):
                    report[part] = measure(bench.tokens or STREAM_TOKENS)
                say(figures.format(**report[part]))
    write_json(folder / "bench.json", report)
    say(f"The figures are in {folder / 'bench.json'}")
    return report


def _shape(bench: BenchSettings, on_gpu: bool) -> Shape:
    usual = "gpu" if on_gpu else "cpu"
    shape = SHAPES[usual if bench.shape == "auto" else bench.shape]
    shape = replace(shape, tokens=bench.tokens or shape.tokens, anchors=bench.anchors or shape.anchors)
    require(
        shape.anchors < shape.tokens,
        f"{shape.anchors} anchors do not fit in {shape.tokens} tokens. Lower bench.anchors.",
    )
    return shape


if __name__ == "__main__":
    main("bench")
