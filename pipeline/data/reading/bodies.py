"""Tell an API's response from text that a model wrote, by signs that only an API gives."""

import re

from pipeline.data.reading.content import first_of
from pipeline.data.reading.places import PLAIN_WORDS, Place
from pipeline.data.reading.streams import ALTERNATIVES, ENDINGS, is_stream

OBJECTS = r"chat\.completion|text_completion|response\b"
# How a body or a message opens, in JSON or as Python prints an object. Matched against text without quotes or spaces.
BODY_OPENING = re.compile(
    rf"(\[*\{{|\w+\()(.*\b)?(object[:=]({OBJECTS})|id[:=](chatcmpl-|(msg|resp)_\w{{16}})"
    r"|choices[:=]\[.*\b(finish_reason[:=]|(message|delta)[:=](\{|\w+\())|candidates:\[\{content:\{)"
)
MESSAGE_OPENING = re.compile(
    r"\[*(\{(.*,)?role:assistant,|\w*(Completion|Response|Message)\w*\((id|content|role)=)|content=.*additional_kwargs="
)
OPENING_CHARACTERS = 400


def is_body(place: Place) -> bool:
    fields = place.fields
    choice = next(filter(None, (listed.item(0) for listed in place.named(*ALTERNATIVES))), None)
    is_message = fields.get("type") == "message" or place.at("message.role") or place.at("output.message.role")
    return bool(
        (re.match(OBJECTS, str(fields.get("object"))) and first_of(fields, "choices", "output") is not None)
        or (choice and (choice.fields.keys() & ENDINGS or choice.at("message.role") or choice.at("content.parts")))
        or (fields.keys() & ENDINGS and (is_message or "generation" in fields))
        or ("done" in fields and fields.keys() & {"model", "done_reason"} and (is_message or "response" in fields))
        or ("text" in fields and fields.keys() & {"meta_info", "generation_info"})
    )


def holds_body(place: Place) -> bool:
    """Look for a body or a stream here, or in an envelope."""
    inner = (child for name, child in place.children.items() if name in PLAIN_WORDS)
    return is_body(place) or is_stream(place.value, place.where) or any(map(holds_body, inner))


def is_unreadable(place: Place, is_log: bool) -> bool:
    """Tell a body that was cut short or printed by Python. In a log, a message may be so too."""
    if not isinstance(place.value, str):
        return False
    opening = re.sub(r"""[\s"'\\]""", "", place.value[:OPENING_CHARACTERS])
    return bool(BODY_OPENING.match(opening) or (is_log and MESSAGE_OPENING.match(opening)))
