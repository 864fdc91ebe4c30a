"""SGLang checks these inside its scheduler, so the checks are found in its source."""

import importlib.util
import re
from pathlib import Path

import pytest

from actors.engines.refused import REFUSED_OPTIONS

pytestmark = pytest.mark.sglang
CHECKS = {
    "min_p": ("managers/scheduler.py", r"spec_algorithm\.is_some\(\)\s+and req\.sampling_params\.min_p > 0"),
    "beam_width": ("beam_search/coordinator.py", r"if not self\.spec_algorithm\.is_none\(\):\s+return \"Beam search"),
}


def test_sglang_still_refuses_the_listed_options():
    source = Path(importlib.util.find_spec("sglang").origin).parent / "srt"
    found = [name for name, (file, check) in CHECKS.items() if re.search(check, (source / file).read_text())]
    assert found == REFUSED_OPTIONS["sglang"]
