"""llama.cpp's server from its command line: `python -m tests.llamacpp.server PROMPTS TOKENS [exact] -- -m ...`.

The build that tests use has no program of its own, so this hands the flags to its library. Each line of PROMPTS has
`input_ids`, and each line of the output after RESULT has the answer's tokens and timings.
"""

import argparse
import json
import sys
from pathlib import Path

import xllamacpp

TYPES = {
    "draft-dflash": "DFLASH",
    "draft-dflash2": "DFLASH",  # this build tells the two apart by the file
    "draft-dspark": "DSPARK",
}


def parameters(flags, is_exact):
    parser = argparse.ArgumentParser()
    for flag in ("-m", "-md", "--spec-type"):
        parser.add_argument(flag)
    parser.add_argument("--spec-draft-n-max", type=int)
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args(flags)

    chosen = xllamacpp.CommonParams()
    chosen.model.path = given.m
    chosen.n_ctx = 512
    chosen.n_parallel = 1
    chosen.hostnames = ["127.0.0.1"]
    chosen.offline = True
    chosen.ui = False
    chosen.cache_ram_mib = 0
    chosen.fit_params = False
    chosen.verbosity = 5 if is_exact else 1  # the log then has each round
    draft = chosen.speculative.draft
    for processor in (chosen.cpuparams, chosen.cpuparams_batch, draft.cpuparams, draft.cpuparams_batch):
        processor.n_threads = given.threads
    if is_exact:
        for model in (chosen, draft):
            model.cache_type_k = model.cache_type_v = xllamacpp.ggml_type.GGML_TYPE_F32
        chosen.flash_attn_type = xllamacpp.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED
    if given.md:
        kind = f"COMMON_SPECULATIVE_TYPE_DRAFT_{TYPES[given.spec_type]}"
        chosen.speculative.types = [getattr(xllamacpp.common_speculative_type, kind)]
        draft.mparams.path = given.md
        draft.n_max = given.spec_draft_n_max
    return chosen


def answer(server, input_ids, tokens):
    greedy = {"temperature": 0, "top_k": 1, "cache_prompt": False, "return_tokens": True, "verbose": True}
    reply = server.handle_completions({"prompt": input_ids, "max_tokens": tokens, **greedy})
    return {"tokens": reply["__verbose"]["tokens"], **reply["timings"]}


def main(arguments):
    split = arguments.index("--")
    prompts, tokens, *modes = arguments[:split]
    server = xllamacpp.Server(parameters(arguments[split + 1 :], "exact" in modes))
    for line in Path(prompts).read_text().splitlines():
        print("RESULT", json.dumps(answer(server, json.loads(line)["input_ids"], int(tokens))), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
