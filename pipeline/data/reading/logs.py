"""Find the request, wherever a server, a gateway or a tracer has put it: the outermost chat outside a response."""

from collections.abc import Iterator

from pipeline.data.reading.calls import Call, the_one, turns_at
from pipeline.data.reading.columns import CHOSEN_COLUMNS, MESSAGE_COLUMNS, PROMPT_COLUMNS, Columns
from pipeline.data.reading.marks import is_marked
from pipeline.data.reading.places import Place
from pipeline.data.reading.responses import RESPONSE_WORDS, reply_in
from pipeline.errors import require

REQUEST_WORDS = ("request", "input", "inputs", "prompt", "prompts", "contents", "params", "obj")
REQUEST_KEYS = {"model", "system", "tools", "temperature", "max_tokens", "stream", "response_format"}
DEEPEST = 7


def call_in_columns(record: Place, columns: Columns) -> Call | None:
    named = columns.request
    own = record.at(named) if named else next(record.named(*MESSAGE_COLUMNS, *PROMPT_COLUMNS, "input", "text"), None)
    return Call(own, columns, True) if own else None


def find_call(record: Place, columns: Columns) -> Call | None:
    named = columns.request
    call = call_in_columns(record, columns)
    if call is None:
        is_elsewhere = not named and not any(turns_at(place) for place in record.named(*CHOSEN_COLUMNS))
        request = (_chat_in(record) or _prompt_in(record)) if is_elsewhere else None
        return Call(request, columns, False) if request else None
    own = call.request
    if call.turns or columns.prompt:
        return call
    is_object = isinstance(own.raw, dict)
    request = _chat_in(own) if named or is_object or own.name in (*MESSAGE_COLUMNS, "input") else None
    if request and call.is_answered and not (named or is_object or _is_a_request(request, call)):
        return call
    if is_object or is_marked(record):  # elsewhere, JSON text with a key `prompt` is what a user wrote
        request = request or _prompt_in(own)
    if call.has_body and not named:  # a log's own `query` or `prompt` may be a label or a preview
        request = request or _chat_in(record)
    return Call(request, columns, False) if request else call


def _is_a_request(chat: Place, pair: Call) -> bool:
    """Tell whether JSON text with a chat in it is a logged request, or a prompt that quotes a chat."""
    keys = chat.line[1].fields.keys()
    if keys & REQUEST_KEYS or is_marked(pair.record) or any(map(reply_in, pair.responses)):
        return True
    column = pair.request.path
    require(
        len(keys) > 1,
        f"{chat.where} has JSON text in '{column}' that may be a logged request, or the prompt itself. "
        f"If it wraps the chat, set data.columns.messages={column}; if the model was given that JSON, "
        f"set data.columns.prompt={column}.",
    )
    return False


def _chat_in(outer: Place) -> Place | None:
    for level in _levels(outer):
        chats = [place for place in level if _is_named_for_a_chat(place) and turns_at(place)]
        chats = [place for place in chats if _is_requested(place)] or chats
        if chats:
            return the_one([place for place in chats if place.name == chats[0].name], "messages")[0]
    return None


def _prompt_in(outer: Place) -> Place | None:
    holders = (place for level in _levels(outer) for place in level if _may_hold_a_prompt(place))
    prompts = (place for holder in holders for place in holder.named("prompt", "input", "text", "input_ids"))
    return next((place for place in prompts if isinstance(place.raw, str | list)), None)


def _levels(outer: Place) -> Iterator[list[Place]]:
    level = [outer]
    for _ in range(DEEPEST):
        yield level
        level = [child for place in level for child in place.children.values() if not child.is_named(RESPONSE_WORDS)]


def _is_named_for_a_chat(place: Place) -> bool:
    is_value = place.name == "value" and place.parent is not None and place.parent.is_named(REQUEST_WORDS)
    return is_value or place.name in MESSAGE_COLUMNS or place.is_named(REQUEST_WORDS)


def _is_requested(place: Place) -> bool:
    return any(outer.is_named(REQUEST_WORDS) for outer in place.line)


def _may_hold_a_prompt(place: Place) -> bool:
    is_body = place.name in ("body", "gen_ai", "params", "obj") or place.is_named(["request"])
    return is_body or (place.parent is not None and bool(place.fields.keys() & {"model", "sampling_params"}))
