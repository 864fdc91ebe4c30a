"""Journals of format 1, whose lines have no checksum, and those without commits, whose fingerprints covered less."""

import json
from dataclasses import replace
from pathlib import Path

from jobs.migrations.checkpoints import has_fingerprint
from pipeline.data.chat.template import ChatFormat
from pipeline.data.journal import FORMAT_VERSION, TARGET, TOKENIZER, header_of, line_for
from pipeline.data.reading.examples import Conversation
from pipeline.files import object_in, replacing
from pipeline.hub import pinned_commits
from pipeline.masking import storable
from pipeline.target.spec import TargetSpec


def upgrade_journal(path: Path, target: TargetSpec, chat: ChatFormat) -> None:
    header = header_of(path)
    identity = header.get("identity")
    if "commits" in header or header.get("format") not in (1, 2) or not isinstance(identity, dict):
        return
    templates = chat.tokenizer.chat_template  # of which only the default one used to be fetched
    fingerprints = (
        chat.fingerprint(),
        chat.fingerprint(templates.get("default") if isinstance(templates, dict) else None),
    )
    if has_fingerprint(target, str(identity.get(TARGET))) and identity.get(TOKENIZER) in fingerprints:
        identity |= {TARGET: target.fingerprint, TOKENIZER: chat.fingerprint()}
        header["commits"] = pinned_commits()
    with replacing(path) as partial, partial.open("wb") as new, path.open("rb") as old:
        old.readline()
        new.write(json.dumps({**header, "format": FORMAT_VERSION}).encode() + b"\n")
        for line in old:
            key, _, text = line.partition(b" ")
            lacks_checksum = b":" not in key and line.endswith(b"\n") and "truncated" in object_in(text)
            name = key.partition(b":")[0]
            is_whole = lacks_checksum or line == line_for(name, text)
            new.write(line_for(name, _without_secrets(text)) if is_whole else line)


def as_released(example: Conversation, chat: ChatFormat) -> Conversation:
    """Return the chat with each message's text parts joined, as the releases keyed it, if the prompt is the same."""
    messages = [{name: value for name, value in one.items() if name != "parts"} for one in example.messages]
    joined = replace(example, messages=messages)
    return joined if joined != example and chat.prompt(joined) == chat.prompt(example) else example


def _without_secrets(text: bytes) -> bytes:
    """The releases stored template options as they were."""
    record = object_in(text)
    if not isinstance(record.get("template_options"), str):
        return text
    options = storable(object_in(record["template_options"].encode()))
    return json.dumps({**record, "template_options": json.dumps(options, ensure_ascii=False)}).encode() + b"\n"
