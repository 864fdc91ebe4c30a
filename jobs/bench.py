"""`blockdraft bench`: time and memory of a training step, beside a dense baseline and the bare matrix products."""

from dataclasses import replace

import torch

from actors.cluster import connected
from actors.stream_bench import measure_stream
from jobs.cli import main
from jobs.console import console, say
from jobs.outputs import output_dir, owned
from jobs.settings import Settings
from pipeline.bench.shapes import SHAPES
from pipeline.bench.suite import run_suite, table
from pipeline.errors import require
from pipeline.files import write_json

STREAM_TOKENS = 4096


def run(settings: Settings) -> None:
    bench, cluster = settings.bench, settings.cluster
    on_gpu = cluster.device == "cuda" or (cluster.device == "auto" and torch.cuda.is_available())
    require(torch.cuda.is_available() or not on_gpu, "cluster.device is cuda, but torch sees no GPU. Set it to cpu.")
    shape = SHAPES[bench.shape if bench.shape != "auto" else "gpu" if on_gpu else "cpu"]
    shape = replace(shape, tokens=bench.tokens or shape.tokens, anchors=bench.anchors or shape.anchors)
    require(
        shape.anchors < shape.tokens,
        f"{shape.anchors} anchors do not fit in {shape.tokens} tokens. Lower bench.anchors.",
    )
    folder = output_dir(settings.output_dir, "bench")
    with owned(folder), console.status("Measuring"):
        report = run_suite(shape, torch.device("cuda" if on_gpu else "cpu"), bench.parts, bench.repeats, bench.baseline)
        if report["parts"]:
            say(table(report))
        if "stream" in bench.parts:
            with connected(cluster.address, cluster.store_gb):
                report["stream"] = measure_stream(bench.tokens or STREAM_TOKENS)
            say(
                "Stream: {gb_per_second:.1f} GB/s, beside {copy_gb_per_second:.1f} GB/s for a plain copy. The store "
                "held at most {peak_rows_in_store:.1f} rows, with a window of {window}.".format(**report["stream"])
            )
        write_json(folder / "bench.json", report)
    say(f"The figures are in {folder / 'bench.json'}")


if __name__ == "__main__":
    main("bench")
