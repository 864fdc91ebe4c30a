"""Read what an offline W&B run holds."""

import json

from wandb.proto.wandb_internal_pb2 import Record


def wandb_parts(folder):
    files = sorted(folder.glob("wandb/offline-run-*/run-*.wandb"))
    return [[Record.FromString(data) for data in _fragments(file.read_bytes())] for file in files]


def wandb_runs(folder):
    """Return the record that each segment begins with."""
    return [next(record.run for record in records if record.HasField("run")) for records in wandb_parts(folder)]


def wandb_endings(folder):
    """Return the state that each segment leaves the run in."""
    endings = []
    for records in wandb_parts(folder):
        kinds = {record.WhichOneof("record_type"): record for record in records}
        failed = "preempted" if "preempting" in kinds else "failed"
        endings.append("crashed" if "exit" not in kinds else failed if kinds["exit"].exit.exit_code else "finished")
    return endings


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
        if kind in (1, 4) and at <= len(data):
            yield record
            record = b""
