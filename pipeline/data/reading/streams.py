"""Join the chunks of a streamed response into the body that it would have had."""

import re
from typing import Any

from pipeline.data.reading.content import Fields, SkipRecord, fields_of, first_of, structured

GROWING = ("content", "text", "reasoning", "reasoning_content", "thinking", "refusal", "arguments", "input")
ALTERNATIVES = ("choices", "candidates")
ENDINGS = ("finish_reason", "stop_reason", "done_reason")
EVENTS = re.compile(r"\s*(?::.*\n\s*)*(?:data|event|id|retry):")
DONE = "[DONE]"
FRAME_KEYS = {*ENDINGS, "generated_text", "meta_info", "is_finished"}


def is_stream(value: Any, where: str) -> bool:
    """Tell server-sent events, lines of JSON or a list of chunks, also in a form that cannot be joined."""
    pieces = _pieces(value, where) if isinstance(value, str | list) else []
    chunks = _chunks(pieces)
    if not chunks or DONE in pieces or any(map(_is_chunk, chunks)):
        return bool(chunks)
    text = value[0] if isinstance(value, list) else value
    return isinstance(text, str) and (any(map(_is_frame, chunks)) or bool(len(chunks) > 1 and EVENTS.match(text)))


def joined_stream(value: Any, where: str) -> Fields | None:
    """Return None unless this is a stream."""
    if not is_stream(value, where):
        return None
    pieces = _pieces(value, where)
    chunks = _chunks(pieces)
    if not any(map(_is_chunk, chunks)):
        raise SkipRecord("has a streamed response in which no reply was found")
    if not all(isinstance(piece, dict) or piece == DONE for piece in pieces[:-1]):
        raise SkipRecord("has a streamed response with a damaged chunk")
    if isinstance(chunks[-1].get("response"), dict):  # the last event repeats the whole
        return chunks[-1]["response"]
    if str(chunks[0].get("type")).startswith("response."):
        raise SkipRecord("has a streamed response that breaks off")

    body: Fields = {}
    for chunk in chunks:
        _add(body, _as_addition(chunk))
    choice = next((body[name][0] for name in ALTERNATIVES if isinstance(body.get(name), list) and body[name]), body)
    if "delta" in choice:
        choice["message"] = choice.pop("delta")
    has_ended = DONE in pieces or body.get("done") or first_of(fields_of(choice, "a choice"), *ENDINGS)
    return body if has_ended else {**body, "finish_reason": "abort"}


def _pieces(value: Any, where: str) -> list[Any]:
    return [piece for item in (value if isinstance(value, list) else [value]) for piece in _pieces_of(item, where)]


def _pieces_of(item: Any, where: str) -> list[Any]:
    if not isinstance(item, str):
        return [item]
    if EVENTS.match(item):
        texts = re.findall(r"(?m)^[ \t]*data:(.*)", item)
    else:
        texts = item.split("\n") if item.startswith(("{", DONE)) else []
    return [structured(text.strip(), where) for text in texts if text.strip()]


def _chunks(pieces: list[Any]) -> list[Fields]:
    return [fields_of(piece, "a chunk") for piece in pieces if isinstance(piece, dict)]


def _is_frame(chunk: Fields) -> bool:
    is_token = isinstance(chunk.get("token"), dict) or isinstance(chunk.get("delta"), str | dict)
    return is_token or bool(chunk.keys() & FRAME_KEYS)


def _is_chunk(chunk: Fields) -> bool:
    choices = first_of(chunk, *ALTERNATIVES)
    choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
    return (
        isinstance(choice.get("delta" if "choices" in chunk else "content"), dict)
        or choice.keys() >= {"text", "finish_reason"}
        or chunk.get("object") == "text_completion"
        or bool(re.match(r"content_block_|response\.(created|completed|incomplete|\w+\.)", str(chunk.get("type"))))
        or "content_block_delta" in chunk
        or ("done" in chunk and isinstance(chunk.get("message"), dict) and "role" in chunk["message"])
        or (chunk.keys() >= {"done", "response"} and ("model" in chunk or len(chunk) == 2))
    )


def generated_message(fields: Fields) -> Fields:
    """Make a message of Ollama's answer to a prompt, which has none though the prompt was given a template."""
    return {"role": "assistant", "content": fields["response"], "thinking": fields.get("thinking")}


def _as_addition(chunk: Fields) -> Fields:
    """Most chunks have the form of the whole. An event about one block of a message is given that form."""
    for name in ("content_block_start", "content_block_delta", "message_stop"):
        chunk = fields_of(chunk[name], "a chunk") if name in chunk else chunk
    if "done" in chunk and isinstance(chunk.get("response"), str):
        return {**chunk, "message": generated_message(chunk)}
    index = first_of(chunk, "index", "content_block_index")
    change = first_of(chunk, "content_block", "start", "delta")
    if not isinstance(change, dict):
        return {name: item for name, item in chunk.items() if name != "type"}
    if index is None:
        return change
    block = {"arguments" if name == "partial_json" else name: item for name, item in change.items()}
    return {"message": {"role": "assistant", "content": [{**block, "index": index}]}}


def _add(whole: Fields, addition: Fields) -> None:
    """Merge a chunk in. Texts grow, a list's items are matched by index, and otherwise the first value stays."""
    for name, new in addition.items():
        old = whole.get(name)
        if isinstance(new, dict) and name != "logprobs":
            whole[name] = old if isinstance(old, dict) else {}
            _add(whole[name], new)
        elif isinstance(new, list):
            whole[name] = old if isinstance(old, list) else []
            for item in new:
                if name not in ALTERNATIVES:
                    _add_item(whole[name], item, _index(item))
                elif isinstance(item, dict) and _index(item) in (None, "0"):  # only the first choice is used
                    _add_item(whole[name], item, "0")
        elif name in GROWING and isinstance(old, str) and isinstance(new, str):
            whole[name] += new
        else:
            whole[name] = old or new


def _index(item: Any) -> str | None:
    index = item.get("index") if isinstance(item, dict) else None
    return None if index is None else str(index).removesuffix(".0")


def _add_item(items: list[Any], item: Any, index: str | None) -> None:
    if index is None:
        items.append(item)
        return
    same = next((old for old in reversed(items) if _index(old) == index), None)
    if same is None or (item.get("id") and same.get("id") and item["id"] != same["id"]):
        items.append(same := {"index": index})
    _add(same, item)
