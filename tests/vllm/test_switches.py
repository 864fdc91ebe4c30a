import json

import pytest

from benchmarks.list_switches import listed_file, listing

pytestmark = pytest.mark.vllm


def test_the_listed_switches_are_vllms():
    assert json.loads(listed_file("vllm").read_text()) == listing("vllm")
