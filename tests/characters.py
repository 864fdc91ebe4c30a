"""The golden target with a tokenizer of single characters, so that it can write JSON."""

import shutil

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests import tiny

CHARACTERS = '{}[]":, 0123456789abcdefghijklmnopqrstuvwxyz<>'
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "n": {"enum": [1, 22, 333]}},
    "required": ["ok", "n"],
    "additionalProperties": False,
}


def save_character_target(folder):
    shutil.copytree(tiny.TARGET, folder, ignore=shutil.ignore_patterns("tokenizer*", "chat_template*"))
    vocabulary = {token: index for index, token in enumerate([*CHARACTERS, "<end>", "<mask>"])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=" "))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", mask_token="<mask>").save_pretrained(folder)
    return folder
