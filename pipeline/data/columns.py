"""The column names that are recognised without a flag."""

import re
from dataclasses import dataclass

MESSAGE_COLUMNS = ("messages", "conversations", "conversation", "chat", "dialogue")
PROMPT_COLUMNS = ("prompt", "question", "instruction", "problem", "query", "turns")
RESPONSE_COLUMNS = ("response", "answer", "output", "completion", "solution")
MEDIA_COLUMNS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
KNOWN_COLUMNS = {*MESSAGE_COLUMNS, *PROMPT_COLUMNS, *RESPONSE_COLUMNS, "input", "text", "input_ids", "loss_mask"}


@dataclass(frozen=True)
class Columns:
    """The user's choice, for files where the names are unusual or ambiguous."""

    messages: str | None = None
    prompt: str | None = None
    response: str | None = None


def column_name(key: object) -> str:
    return re.sub(r"[\s-]+", "_", str(key).strip().lower())
