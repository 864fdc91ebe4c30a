"""Read what an offline W&B run holds."""

import json

from wandb.proto.wandb_internal_pb2 import Record


def wandb_parts(folder):
    files = sorted(folder.glob("wandb/offline-run-*/run-*.wandb"))
    return [[Record.FromString(data) for data in _fragments(file.read_bytes())] for file in files]


def wandb_history(folder):
    """Return the values that were logged under each key."""
    logged = {}
    for records in wandb_parts(folder):
        for item in (item for record in records for item in record.history.item):
            logged.setdefault(item.key or "/".join(item.nested_key), []).append(json.loads(item.value_json))
    return logged


def _fragments(data):
    """W&B writes LevelDB's log format: 32 KiB blocks of fragments, each behind a header of 7 bytes."""
    at = 7
    record = b""
    while at + 7 <= len(data):
        if 32768 - at % 32768 < 7:
            at += 32768 - at % 32768
            continue
        length = int.from_bytes(data[at + 4 : at + 6], "little")
        kind = data[at + 6]
        record = record + data[at + 7 : at + 7 + length]
        at = at + 7 + length
        if kind in (1, 4):
            yield record
            record = b""
