"""The file that W&B keeps a segment in. It has LevelDB's log format: records, cut into fragments that fill blocks."""

import os
from pathlib import Path

BLOCK = 32768  # bytes
START = b":W&B\xe1\xbe\x00"  # of a file in the one version that is known here
HEADER = 7  # bytes, of each fragment
LAST_FRAGMENTS = (1, 4)  # the kinds that end a record


def mended_records(file: Path) -> list[bytes]:
    """Return the whole records, and cut off one that a kill has torn.

    At such a record, or at a file that has none, `wandb sync` gives up on the run's later segments too.
    """
    data = file.read_bytes()
    if not START.startswith(data[: len(START)]):
        return []
    records = []
    fragments = []
    at = whole_up_to = len(START)
    while at + HEADER <= len(data):
        end = at + HEADER + int.from_bytes(data[at + 4 : at + 6], "little")
        fragments.append(data[at + HEADER : end])
        if data[at + 6] in LAST_FRAGMENTS and end <= len(data):
            records.append(b"".join(fragments))
            fragments = []
            whole_up_to = end
        room = -end % BLOCK
        at = end + room if room < HEADER else end
    if len(records) < 2:  # the first has W&B's version, and the second the run
        file.unlink()
    elif whole_up_to < len(data):
        os.truncate(file, whole_up_to)
    return records
