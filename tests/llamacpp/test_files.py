"""Our GGUF files have the keys and the tensors that llama.cpp's own converter writes."""

import json
import shlex
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import GPT2Tokenizer, Qwen2Tokenizer

from actors.engines.registry import serve_commands
from jobs.launch import cli
from pipeline.drafters.registry import build_drafter
from pipeline.errors import UserError
from pipeline.serving.folder import write_drafter
from pipeline.serving.gguf.drafter import write_gguf_drafter
from pipeline.serving.gguf.target import open_gguf_target
from pipeline.serving.pair import Pair
from pipeline.target.spec import read_target
from pipeline.target.vocabulary import load_vocabulary
from tests import runs, tiny
from tests.llamacpp.targets import LINEAR, MIXED, YARN, save_target

pytestmark = pytest.mark.llamacpp
SOURCE = Path(sys.prefix) / "llama.cpp"  # `make test-llamacpp` unpacks it there
CONVERT_ALL = """
import json, sys, convert_hf_to_gguf
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = arguments
    convert_hf_to_gguf.main()
"""
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 100.0}
TARGETS = {
    "llama": {"tie_word_embeddings": True},
    "llama3": {"rope_parameters": LLAMA3, "attention_bias": True},
    "qwen3": {"model_type": "qwen3", "vocab_size": 49160, "rope_parameters": {**YARN, "beta_fast": 16}},
}
DRAFTERS = {
    "dflash": ("dflash", {"sliding_window": 6, "rope_parameters": LINEAR}),
    "dflash2": ("dflash2", {"rope_parameters": YARN}),
    "dspark": ("dspark", {"enable_confidence_head": False}),
    "fewer tokens": ("dspark", MIXED),
}
DESCRIPTIVE = {f"general.{name}" for name in ("name", "size_label", "basename", "finetune")}  # guessed from a folder


def contents(file):
    """Return the keys with their types, and the tensors. The library's reader takes seconds over a vocabulary."""
    with file.open("rb") as stream:

        def number(code):
            return struct.unpack(f"<{code}", stream.read(struct.calcsize(code)))[0]

        def value(kind):
            if kind == 9:
                kind = number("I")
                return kind, [value(kind) for _ in range(number("Q"))]
            return stream.read(number("Q")).decode() if kind == 8 else number("BbHhIif?  Qqd"[kind])

        assert stream.read(8) == b"GGUF\3\0\0\0"
        tensor_count, key_count = number("Q"), number("Q")
        keys = {value(8): (kind := number("I"), value(kind)) for _ in range(key_count)}
        places = [
            (value(8), [number("Q") for _ in range(number("I"))], number("I"), number("Q")) for _ in range(tensor_count)
        ]
        stream.read(-stream.tell() % 32)
        data = stream.read()
    types = {0: np.float32, 1: np.float16, 27: np.int64}
    tensors = {
        name: np.frombuffer(data, types[kind], np.prod(shape), start).reshape(shape[::-1])
        for name, shape, kind, start in places
    }
    return {name: one for name, one in keys.items() if name not in DESCRIPTIVE}, tensors


def assert_same(ours, theirs):
    (our_keys, our_tensors), (their_keys, their_tensors) = contents(ours), contents(theirs)
    different = {name for name in our_keys | their_keys if our_keys.get(name) != their_keys.get(name)}
    assert not {name: [str(keys.get(name))[:80] for keys in (our_keys, their_keys)] for name in different}
    assert our_tensors.keys() == their_tensors.keys()
    for name, tensor in our_tensors.items():
        tolerance = 1e-6 if name == "rope_freqs.weight" else 0  # which is computed
        np.testing.assert_allclose(tensor, their_tensors[name], rtol=tolerance, err_msg=name, strict=True)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Each folder has a model, our file and the converter's."""
    folder = tmp_path_factory.mktemp("files")
    targets = {name: open_gguf_target(save_target(folder / name, **own), None) for name, own in TARGETS.items()}
    for name, target in targets.items():
        target.place(folder / name / "ours.gguf")
    spec = targets["llama"].spec
    for name, (kind, options) in DRAFTERS.items():
        drafter = tiny.randomise(build_drafter(tiny.make_config(kind, spec, mask_token_id=16, **options)))
        if name == "fewer tokens":
            drafter.keep_tokens(torch.arange(2, 200, 3), load_vocabulary(spec, tiny.CPU, torch.float32))
        write_drafter(folder / name, drafter, torch.float32)
        write_gguf_drafter(folder / name / "ours.gguf", drafter, targets["llama"])
    calls = [
        [str(folder / name), "--outtype", "f16", "--outfile", str(folder / name / "theirs.gguf")]
        + ["--target-model-dir", spec.path] * (name in DRAFTERS)
        for name in (*TARGETS, *DRAFTERS)
    ]
    subprocess.run([sys.executable, "-c", CONVERT_ALL, json.dumps(calls)], cwd=SOURCE, check=True)
    return folder, spec


@pytest.mark.parametrize("name", [*TARGETS, *DRAFTERS])
def test_our_file_is_the_converters(name, made):
    assert_same(made[0] / name / "ours.gguf", made[0] / name / "theirs.gguf")


@pytest.mark.parametrize(("kind", "splitter"), [(GPT2Tokenizer, "gpt-2"), (Qwen2Tokenizer, "qwen2")])
def test_a_fine_tunes_tokenizer_is_written_as_transformers_saved_it(kind, splitter, tmp_path):
    before = open_gguf_target(save_target(tmp_path), None).tokenizer
    kind.from_pretrained(tmp_path).save_pretrained(tmp_path)
    after = open_gguf_target(read_target(str(tmp_path)), None).tokenizer
    assert after["tokenizer.ggml.pre"] == splitter
    for name in ("tokens", "merges", "eos_token_id", "clean_spaces"):
        assert after[f"tokenizer.ggml.{name}"] == before[f"tokenizer.ggml.{name}"]


def test_a_cards_command_writes_the_files_that_it_serves(made, tmp_path, monkeypatch):
    folder, spec = made
    monkeypatch.chdir(tmp_path)
    command = serve_commands(Pair.of_target(tiny.make_config("dspark", spec), spec), folder / "fewer tokens")
    (_, job, *arguments), serving = map(shlex.split, command["llama.cpp"].splitlines())
    cli.run(job, arguments)
    for flag, name in (("--model", "llama"), ("--model-draft", "fewer tokens")):
        assert_same(tmp_path / serving[serving.index(flag) + 1], folder / name / "theirs.gguf")


def test_a_users_file_gives_the_tokenizer_if_it_is_of_the_target(made, tmp_path):
    folder, spec = made
    given = folder / "llama" / "theirs.gguf"
    chosen = (f"draft={folder / 'dflash2'}", f"target.path={spec.path}", "export.format=gguf", f"target.gguf={given}")
    out = runs.job("export", tmp_path / "out", None, *chosen)
    assert_same(out / "draft.gguf", folder / "dflash2" / "theirs.gguf")
    assert f"--model {given} --model-draft {out}/draft.gguf" in (out / "README.md").read_text()
    assert not (out / "target.gguf").exists()
    for target, file, reason in (
        (save_target(tmp_path / "other", seed=1), given, "their embeddings differ"),
        (tiny.spec(), given, "is not of"),
        (spec, folder / "llama" / "config.json", "cannot be read as a model"),
        (tiny.spec(), None, "writes only tokenizers like"),
        (save_target(tmp_path / "mistral", "mistral"), None, "it is a MistralForCausalLM"),
    ):
        with pytest.raises(UserError, match=reason):
            open_gguf_target(target, file and str(file))
