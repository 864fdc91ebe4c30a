"""SGLang's own resolver accepts what a plan gives it, and its own formula finds the room that was planned."""

import json
import subprocess
import sys

import pytest

from tests import tiny
from tests.engine_configs import KINDS

pytestmark = pytest.mark.sglang


def test_each_kind_of_cache_has_room_for_its_longest_sample_and_its_planned_requests(tmp_path):
    hybrid = KINDS["hybrid-with-tower"]
    with_head = {**hybrid, "text_config": {**hybrid["text_config"], "mtp_num_hidden_layers": 1}}
    for name, config in {**KINDS, "hybrid-with-tower": with_head}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "tests.sglang.plans", tmp_path, "data.max_length=8192"]
    done = subprocess.run(command, cwd=tiny.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    held = {line.partition(": holds")[0] for line in done.stdout.splitlines()}
    expected = {f"{name} on {machine}" for name in KINDS for machine in ("8 h100", "16 h200")}
    assert expected | {"small on 1 rtx4090"} <= held, done.stdout
    assert "hybrid-with-tower" in {line.split()[0] for line in done.stdout.splitlines() if line.endswith(", mtp")}
