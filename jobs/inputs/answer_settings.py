"""The settings that `regenerate` answers with. Once it has answers, it keeps those that they were made with."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from jobs.config.keeping import KeptSettings, as_begun, deciding_values
from jobs.config.loading import Invocation
from jobs.config.schema import Settings
from jobs.config.validation import with_values
from jobs.folders.outputs import JOURNAL, has_begun
from jobs.inputs.prompts import PromptReader
from jobs.reporting.console import warn
from pipeline.data.journal import TARGET, TOKENIZER, header_of
from pipeline.files import digest
from pipeline.target.spec import TargetSpec

KEEP_REPLIES = "regenerate.keep_replies"
SAMPLING = ("seed", "decode.max_new_tokens", "decode.temperature", "decode.top_k", "decode.top_p")


def answering_settings(invocation: Invocation) -> Settings:
    """Put `regenerate`'s keys in the place of those that they shadow, and keep the sampling of earlier answers."""
    invocation = keeping_as_begun(invocation)
    own = invocation.settings.regenerate
    shadowing = {
        "decode.max_new_tokens": own.max_new_tokens,
        "decode.batch_size": own.batch_size,
        "cluster.capturers": own.engines,
        "cluster.share_gpu": False,  # as there is no trainer
    }
    settings = with_values(invocation.settings, {key: value for key, value in shadowing.items() if value is not None})
    stored = _stored_identity(invocation.folder)
    if stored is None:
        return settings
    typed = {key.replace("regenerate.", "decode.") for key in invocation.written.typed}
    kept = KeptSettings({key: stored[key] for key in SAMPLING if key in stored and key not in typed})
    return _keeping(replace(invocation, settings=settings), kept).settings


def keeping_as_begun(invocation: Invocation) -> Invocation:
    """Give regenerate.keep_replies the value that the answers began with. A journal names it only if it was on."""
    stored = _stored_identity(invocation.folder)
    if stored is None:
        return invocation
    return _keeping(invocation, KeptSettings({KEEP_REPLIES: bool(stored.get(KEEP_REPLIES))}))


def journal_identity(settings: Settings, target: TargetSpec, reader: PromptReader) -> dict[str, Any]:
    """Return all that decides the answers, under the names that a refusal shows."""
    return {
        TARGET: target.fingerprint,
        TOKENIZER: reader.chat.fingerprint(),
        "the grammar": digest(asdict(reader.grammar)) if reader.grammar else None,
        **deciding_values(settings, SAMPLING),
        **({KEEP_REPLIES: True} if settings.regenerate.keep_replies else {}),
    }


def _stored_identity(folder: Path) -> dict[str, Any] | None:
    stored = header_of(folder / JOURNAL).get("identity")
    return stored if has_begun(folder) and isinstance(stored, dict) else None


def _keeping(invocation: Invocation, kept: KeptSettings) -> Invocation:
    settings, warnings = as_begun(invocation, kept)
    for warning in warnings:
        warn(warning)
    return replace(invocation, settings=settings)
