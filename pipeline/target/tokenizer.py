"""Load a target's tokenizer once in a process, since a large one takes about a second."""

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pipeline.errors import UserError, first_line, require

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class LoadedTokenizer(NamedTuple):
    tokenizer: "PreTrainedTokenizerBase"
    # A fast tokenizer as JSON, from before its first use: encoding switches any stored padding and truncation off.
    rules: str | None


@lru_cache(4)
def load_tokenizer(folder: Path, trust_remote_code: bool, files_digest: str) -> LoadedTokenizer:
    """Load it again only if the folder's files have another digest."""
    from transformers import AutoTokenizer

    cure = "Save the tokenizer into the model's folder with tokenizer.save_pretrained()."
    names = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
    require(any((folder / name).exists() for name in names), f"The target in {folder} has no tokenizer. {cure}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # tokenizers raises bare Exceptions
        raise UserError(f"The tokenizer in {folder} cannot be read ({first_line(error)}). {cure}") from error
    return LoadedTokenizer(tokenizer, tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else None)
