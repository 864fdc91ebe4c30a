"""SGLang's memory. Weights, states and the cache take a share of what is free at its start, and passes the rest."""

import math
from typing import Any

from actors.engines.budget import (
    A_COUNT,
    A_COUNT_OR_OFF,
    A_SHARE,
    AN_AMOUNT,
    IMAGE_SHARE,
    MIB,
    SPARE_TOKENS,
    Bounds,
    Budget,
    Demand,
    best,
)

COUNTED: dict[str, Bounds] = {
    **{"mem_fraction_static": A_SHARE, "chunked_prefill_size": A_COUNT_OR_OFF, "cpu_offload_gb": AN_AMOUNT},
    **dict.fromkeys(("max_total_tokens", "max_running_requests", "max_mamba_cache_size", "context_length"), A_COUNT),
    **dict.fromkeys(("disable_radix_cache", "kv_cache_dtype", "quantization", "language_model_only")),
    **{"ep_size": A_COUNT, "moe_a2a_backend": None},  # without which a server may be unable to split the experts
}
SERVED_REQUESTS = 48  # its own default with a drafter
PREFIX_SLOTS = 5  # the states that a request takes with the prefix cache on
SLIDING_SHARE = 0.8  # sliding layers get room for this share of the tokens
SLIDING_MARGIN = 512  # tokens past its window that a request holds
GRAPHED_REQUESTS = 1024  # more than it ever captures a graph for
LARGE_CARD = 60 * 1024 * MIB
IMAGE_CACHE_BYTES = 1124 * MIB


def sglang_budget(demand: Demand) -> Budget:
    given = demand.given(COUNTED)
    return best([_with_chunk(demand, given, chunk) for chunk in demand.chunks("chunked_prefill_size")], demand)


def _with_chunk(demand: Demand, given: dict[str, Any], chunk: int) -> Budget:
    cache = demand.target.cache
    wanted = demand.wanted("max_running_requests", SERVED_REQUESTS)
    workspace = _workspace(demand, chunk, wanted)
    share = given.get("mem_fraction_static", max(0.01, math.floor(1000 * (1 - workspace / demand.card_bytes)) / 1000))
    # A prefix hit would skip tokens of a capture. For answers, it is not worth four more states to each request.
    has_no_prefixes = demand.use == "capture" or (demand.use == "answer" and cache.state_bytes > 0)
    has_no_prefixes = given.get("disable_radix_cache", has_no_prefixes)
    states_each = 1 if has_no_prefixes else PREFIX_SLOTS

    state = cache.state_bytes / demand.ways
    verified = state * (demand.served.proposals + 1 if demand.served else 0)  # a state after each token of a block
    request = states_each * state + verified
    fixed = demand.weight_bytes + state + verified + (IMAGE_CACHE_BYTES if demand.vision_bytes else 0)
    token: float = cache.numbers(demand.ways) * demand.cache_itemsize
    token += demand.drafter_layers * demand.drafter_layer_bytes
    sliding = cache.sliding_numbers(demand.ways) * demand.cache_itemsize
    if sliding and has_no_prefixes:  # then it sets each request's window aside, and two passes
        request += sliding * (cache.window + SLIDING_MARGIN)
        fixed += sliding * 2 * chunk
    elif sliding:
        token = sliding + (token - sliding) / SLIDING_SHARE
    token = max(1, token)
    fewest_tokens = max(demand.longest, cache.window) + SPARE_TOKENS

    room = share * (demand.card_bytes - demand.process_bytes) - fixed
    requests = given.get("max_running_requests") or demand.slots(wanted, room, request, token)
    arguments: dict[str, Any] = {
        "mem_fraction_static": share,
        "chunked_prefill_size": chunk,
        "max_running_requests": requests,
    }
    if has_no_prefixes:
        arguments["disable_radix_cache"] = True
    if state:
        arguments["max_mamba_cache_size"] = states_each * requests
    if demand.beside_trainer:  # it would fill its share otherwise
        arguments["max_total_tokens"] = fewest_tokens + 2 * chunk
    arguments |= given

    states = arguments.get("max_mamba_cache_size", states_each * requests)
    requests = max(1, min(requests, states // states_each))
    set_aside = requests * request + (states - requests * states_each) * state
    tokens = max(0, int((room - set_aside) / token))
    tokens = min(tokens, arguments.get("max_total_tokens", tokens))
    if demand.beside_trainer:
        least = fixed + set_aside + max(tokens, fewest_tokens) * token + workspace
    else:
        is_given = given.keys() & {"max_running_requests", "max_mamba_cache_size"}
        least = fixed + (set_aside if is_given else request) + fewest_tokens * token
        least += (1 - share) * (demand.card_bytes - demand.process_bytes)
    longest = min(max(0, tokens - SPARE_TOKENS), given.get("context_length", tokens))
    least += demand.process_bytes
    return Budget(arguments=arguments, least_bytes=least, requests=requests, tokens=tokens, longest=longest)


def _workspace(demand: Demand, chunk: int, requests: int) -> float:
    """Return what SGLang would leave for activations and CUDA graphs, with room for the taps and for images."""
    megabytes = 512 + 1.5 * max(chunk, 2048) + 128 * demand.ways
    if demand.use != "capture":
        megabytes += 2 * min(requests, GRAPHED_REQUESTS) + (1536 if demand.target.has_latent_attention else 600)
    if demand.card_bytes > LARGE_CARD and not demand.beside_trainer:
        megabytes = max(megabytes, 10 * 1024)
    images = IMAGE_SHARE * demand.card_bytes if demand.vision_bytes and demand.use == "serve" else 0
    return megabytes * MIB + (2 * chunk * demand.captured_bytes if demand.use == "capture" else 0) + images
