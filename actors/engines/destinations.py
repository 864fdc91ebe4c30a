"""Tell a process inside an engine, through a request, where that request's hidden states go.

SGLang imports this module in every process on a machine where blockdraft is installed. Keep its imports light.
"""

import json
import os
import uuid
from dataclasses import asdict

from actors.capture_buffer import BufferAddress, CaptureBuffer

OWNER = "BLOCKDRAFT_CAPTURE_OWNER"  # the target worker's process id, in the environment of an engine that captures
MARK = "blockdraft:"
KEPT_BUFFERS = 2
_mapped: dict[BufferAddress, CaptureBuffer] = {}  # the most recently used last


def destination(buffer: CaptureBuffer, first_row: int, spans: list[list[int]]) -> str:
    """Make a unique name that carries the place, and the spans of tokens to keep."""
    return MARK + json.dumps([asdict(buffer.address), first_row, spans, uuid.uuid4().hex])


def open_destination(name: str) -> tuple[CaptureBuffer, int, list[list[int]]]:
    fields, first_row, spans, _ = json.loads(name.removeprefix(MARK))
    address = BufferAddress(**{**fields, "owner": int(os.environ[OWNER])})
    _mapped[address] = _mapped.pop(address) if address in _mapped else CaptureBuffer(address)
    if len(_mapped) > KEPT_BUFFERS:
        _mapped.pop(next(iter(_mapped))).close()
    return _mapped[address], first_row, spans
