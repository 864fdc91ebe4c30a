"""A chat template for the character target, with which that thinks up to a character that it happens to write."""

import json
import re
from pathlib import Path

import jsonschema

from pipeline.decoding.decoder import Decoder
from pipeline.decoding.requests import DecodeOptions, Request
from tests.characters import CHARACTERS, SCHEMA

TEMPLATE = """
{%- for m in messages %}<{{ m.role }}>
  {%- if m.reasoning_content %}<t>{{ m.reasoning_content }}CLOSER{% endif %}{{ m.content }}<end>
{%- endfor %}
{%- if add_generation_prompt %}<assistant><t>{% endif %}"""
QUESTION = {"messages": [{"role": "user", "content": "why"}], "regex": "[0-9]{5}"}
QUESTIONS = [QUESTION, {"messages": QUESTION["messages"], "json_schema": SCHEMA}]


def make_it_think(target):
    """Give the target the template, and return its reasoning about QUESTION, with the character that ends that."""
    prompt = [*map(CHARACTERS.index, "<user>why"), len(CHARACTERS), *map(CHARACTERS.index, "<assistant><t>")]
    (free,) = Decoder(target).decode([Request(prompt)], DecodeOptions(24))
    text = "".join(CHARACTERS[token] for token in free.output_ids if token < len(CHARACTERS))
    end = next(at for at in range(3, len(text)) if text[at] not in text[:at] + ' "')
    (Path(target.spec.path) / "chat_template.jinja").write_text(TEMPLATE.replace("CLOSER", f"{{{{ '{text[end]}' }}}}"))
    return text[: end + 1]


def assert_thought_before_both(generations, reasoning):
    """These end with the answers to QUESTIONS."""
    digits, as_json = (generation["text"] for generation in generations[-2:])
    assert_thought_and_answered(digits, reasoning)
    assert as_json.startswith(reasoning)
    jsonschema.validate(json.loads(as_json.removeprefix(reasoning)), SCHEMA)


def assert_thought_and_answered(text, reasoning):
    assert re.fullmatch(re.escape(reasoning) + QUESTION["regex"], text)
