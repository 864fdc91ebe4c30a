"""The column names that are recognised without a flag."""

import re
from dataclasses import dataclass
from functools import lru_cache

from pipeline.options import option

MESSAGE_COLUMNS = ("messages", "conversations", "conversation", "chat", "dialogue")
PROMPT_COLUMNS = ("prompt", "question", "instruction", "problem", "query", "turns")
RESPONSE_COLUMNS = ("response", "answer", "output", "completion", "solution")
MEDIA_COLUMNS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
CHOSEN_COLUMNS = ("chosen", "chosen_messages", "chosen_response", "preferred_output")
KNOWN_COLUMNS = {
    *(*MESSAGE_COLUMNS, *PROMPT_COLUMNS, *RESPONSE_COLUMNS),
    *("input", "text", "input_ids", "loss_mask", "chosen", "request"),
}


@dataclass(frozen=True)
class Columns:
    """The user's choice, for files where the names are unusual or ambiguous."""

    messages: str | None = option(
        None, "The data's column of chats, or a path such as `log.request.messages`. Unset: found by its name"
    )
    prompt: str | None = option(None, "The data's column of prompts. Unset: found by its name")
    response: str | None = option(None, "The data's column of replies. Unset: found by its name")

    @property
    def request(self) -> str | None:
        """The column that the user has named for prompts, or else for chats."""
        return self.prompt or self.messages

    def names(self) -> set[str]:
        """Return the names that a header may have for these columns."""
        paths = [path for path in (self.messages, self.prompt, self.response) if path]
        return {column_name(name) for path in paths for name in (path, path.partition(".")[0])}


@lru_cache(4096)
def column_name(key: str) -> str:
    """Return a name in snake case, from any other."""
    return re.sub(r"[\s-]+|(?<=[a-z]{2})(?=[A-Z])", "_", str(key).strip()).lower()
