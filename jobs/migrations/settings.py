"""A config.yaml from when sentences and paths were masked too."""

import re

from pipeline.masking import is_secret


def was_masked(value: object) -> bool:
    return any(map(is_secret, re.findall(r"""([\w-]+)(?:["']\s*:\s*|=)["']?\*\*\*""", str(value))))
