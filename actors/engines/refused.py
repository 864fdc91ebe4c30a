"""The sampling options that an engine takes in plain decoding, and refuses once it speculates in any way."""

import json
from pathlib import Path

# By the engine's name, for those whose source has been read for it.
REFUSED_OPTIONS: dict[str, list[str]] = {
    file.parent.name: json.loads(file.read_bytes()) for file in sorted(Path(__file__).parent.glob("*/refused.json"))
}
