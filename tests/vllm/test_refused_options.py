import pytest

from actors.engines.refused import REFUSED_OPTIONS

pytestmark = pytest.mark.vllm
OPTIONS = {
    **{"min_p": 0.1, "logit_bias": {3: 1.0}, "top_k": 5, "top_p": 0.5, "seed": 1, "n": 2, "min_tokens": 2},
    **{"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "logprobs": 2},
    **{"prompt_logprobs": 1, "allowed_token_ids": [3], "bad_words": ["w1"], "stop": ["w1"]},
}


def test_vllms_own_check_refuses_the_listed_options_and_no_others():
    from vllm import SamplingParams
    from vllm.config import SpeculativeConfig
    from vllm.exceptions import VLLMValidationError

    lookup = SpeculativeConfig(method="ngram", num_speculative_tokens=3)
    refused = []
    for name, value in OPTIONS.items():
        sampling = SamplingParams(**{name: value})
        sampling._validate_spec_decode(None)
        try:
            sampling._validate_spec_decode(lookup)
        except VLLMValidationError:
            refused.append(name)
    assert refused == REFUSED_OPTIONS["vllm"]
