"""A byte-level BPE tokenizer as GGUF keys. A drafter's file repeats its target's."""

import json
import re
from typing import Any

from pipeline.errors import require
from pipeline.files import read_json
from pipeline.serving.gguf.writing import Keys
from pipeline.target.spec import TargetSpec

CURE = "Set target.gguf to a GGUF file of the target."
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|NUMBER"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp has each way to split text built in, under a name.
SPLITTERS: dict[tuple[str, ...], str] = {
    ("as GPT-2",): "gpt-2",  # also what Transformers saves of SmolLM2's
    ("each digit", "as GPT-2"): "smollm",
    (WORDS.replace("NUMBER", r"\p{N}"), "bytes"): "qwen2",
    (WORDS.replace("NUMBER", r"\p{N}{1,3}"), "bytes"): "llama-bpe",
}
SPECIAL = {"bos": "bos", "eos": "eos", "unk": "unknown", "sep": "seperator", "pad": "padding", "mask": "mask"}
MARKUP = re.compile(r"<\|.*\|>|<pad>|<mask>|<unused.*>")  # control tokens, even where they are not marked special
NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5


def tokenizer_keys(target: TargetSpec) -> Keys:
    folder = target.folder()
    stored, settings, config = (
        read_json(folder / name, "Copy it again.") if (folder / name).exists() else {}
        for name in ("tokenizer.json", "tokenizer_config.json", "config.json")
    )
    splitting = stored.get("pre_tokenizer") or {}
    splitter = SPLITTERS.get(tuple(map(_rule, splitting.get("pretokenizers", [splitting]))))
    normalizer = (stored.get("normalizer") or {}).get("type")
    require(
        splitter and stored["model"].get("type") == "BPE" and normalizer in (None, "NFC"),
        f"blockdraft writes only tokenizers like SmolLM2's, Llama 3's and Qwen's as GGUF, and {target.source.name} "
        f"has another. {CURE}",
    )
    tokenizer = target.tokenizer()
    tokens, types = [f"[PAD{number}]" for number in range(target.vocab_size)], [UNUSED] * target.vocab_size
    vocabulary = tokenizer.get_vocab()
    require(max(vocabulary.values()) < len(tokens), f"The tokenizer has more tokens than the target. {CURE}")
    for text, number in vocabulary.items():
        tokens[number], types[number] = text, NORMAL
    for number, added in tokenizer.added_tokens_decoder.items():
        types[number] = CONTROL if added.special or MARKUP.fullmatch(added.content) else USER_DEFINED
    keys = {
        "model": "gpt2",
        "pre": splitter,
        "tokens": tokens,
        "token_type": types,
        "merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in stored["model"]["merges"]],
        "normalizer.nfc": True if normalizer else None,
        "clean_spaces": settings.get("clean_up_tokenization_spaces"),
        "add_space_prefix": settings.get("add_prefix_space") if target.model_type == "llama" else None,
    }
    for ours, theirs in SPECIAL.items():
        named = settings.get(f"{ours}_token")
        number = vocabulary.get(named["content"] if isinstance(named, dict) else named, config.get(f"{ours}_token_id"))
        keys[f"{theirs}_token_id"] = number if isinstance(number, int) and number >= 0 else None
    around_nothing = tokenizer.encode("")
    adds_bos = around_nothing[:1] == [keys["bos_token_id"]]
    for end, adds in (("bos", adds_bos), ("eos", around_nothing[adds_bos:] == [keys["eos_token_id"]])):
        if stored.get("post_processor") or f"add_{end}_token" in settings:
            keys[f"add_{end}_token"] = adds
    if (target.model_type, splitter) == ("llama", "smollm"):  # for which llama.cpp's converter always says it
        keys["add_bos_token"] = adds_bos
    templates = tokenizer.chat_template
    named_templates = dict(templates) if isinstance(templates, dict) else {"default": templates}
    found = {
        **{f"tokenizer.ggml.{name}": value for name, value in keys.items()},
        "tokenizer.chat_template": named_templates.pop("default", None),
        "tokenizer.chat_templates": sorted(named_templates) or None,
        **{f"tokenizer.chat_template.{name}": text for name, text in named_templates.items()},
    }
    return {name: value for name, value in found.items() if value is not None}


def _rule(step: dict[str, Any]) -> str:
    match step:
        case {"type": "Digits", "individual_digits": True}:
            return "each digit"
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "as GPT-2" if step.get("use_regex", True) else "bytes"
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return pattern
    return json.dumps(step)
