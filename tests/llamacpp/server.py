"""`llama-server` over xllamacpp, which has llama.cpp's HTTP server as a library, and no program of its own."""

import argparse
import importlib.metadata
import os
import signal

TYPES = {
    "ngram-simple": "NGRAM_SIMPLE",
    "draft-dflash": "DRAFT_DFLASH",
    "draft-dflash2": "DRAFT_DFLASH",  # this build tells the two apart by the file
    "draft-dspark": "DRAFT_DSPARK",
}
TEXTS = ("model", "model-draft", "host", "flash-attn")
CACHE_TYPES = [f"cache-type-{part}{model}" for part in "kv" for model in ("", "-draft")]
NUMBERS = ("threads", "parallel", "ctx-size", "cache-ram", "log-verbosity", "spec-draft-n-max")


def read_flags():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--version", action="store_true")
    parser.add_argument("--spec-type", type=lambda text: [TYPES[one] for one in text.split(",")], help=" ".join(TYPES))
    for name in (*TEXTS, *CACHE_TYPES):
        parser.add_argument(f"--{name}")
    for name in (*NUMBERS, "spec-ngram-simple-size-n", "spec-ngram-simple-size-m"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--spec-draft-p-min", type=float, default=0.0)
    for name in ("offline", "metrics"):
        parser.add_argument(f"--{name}", action="store_true")
    given = parser.parse_args()
    if given.version:
        parser.exit(message=f"version: {importlib.metadata.version('xllamacpp')}\n")
    return given


def serve(given):
    import xllamacpp

    chosen = xllamacpp.CommonParams()
    chosen.model.path = given.model
    chosen.n_ctx = given.ctx_size or 0
    chosen.n_parallel = given.parallel
    chosen.hostnames = [given.host]
    chosen.api_keys = [os.environ["LLAMA_API_KEY"]]
    chosen.offline = given.offline
    chosen.endpoint_metrics = given.metrics
    chosen.cache_ram_mib = given.cache_ram
    chosen.verbosity = given.log_verbosity or 1
    chosen.ui = chosen.fit_params = False
    draft, lookup = chosen.speculative.draft, chosen.speculative.ngram_simple
    for processor in (chosen.cpuparams, chosen.cpuparams_batch, draft.cpuparams, draft.cpuparams_batch):
        processor.n_threads = given.threads
    for name in CACHE_TYPES:
        kind = getattr(xllamacpp.ggml_type, f"GGML_TYPE_{(vars(given)[name.replace('-', '_')] or 'f16').upper()}")
        setattr(draft if name.endswith("draft") else chosen, name.removesuffix("-draft").replace("-", "_"), kind)
    if given.flash_attn == "off":
        chosen.flash_attn_type = xllamacpp.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED
    if given.spec_type:
        kinds = xllamacpp.common_speculative_type
        chosen.speculative.types = [getattr(kinds, f"COMMON_SPECULATIVE_TYPE_{one}") for one in given.spec_type]
    if given.model_draft:
        draft.mparams.path, draft.n_max = given.model_draft, given.spec_draft_n_max
        draft.p_min = given.spec_draft_p_min
    if given.spec_ngram_simple_size_n:
        lookup.size_n, lookup.size_m = given.spec_ngram_simple_size_n, given.spec_ngram_simple_size_m
    return xllamacpp.Server(chosen)


if __name__ == "__main__":
    server = serve(read_flags())
    signal.pause()
