"""vLLM's memory. It takes a share of the whole card, and its cache gets what the weights and a pass leave of that."""

import math
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from pipeline.target.cache_size import CacheSize

COUNTED: dict[str, Bounds] = {
    **{"gpu_memory_utilization": A_SHARE, "max_model_len": A_COUNT_OR_OFF, "cpu_offload_gb": AN_AMOUNT},
    **dict.fromkeys(("kv_cache_memory_bytes", "max_num_seqs", "max_num_batched_tokens"), A_COUNT),
    **dict.fromkeys(("enable_prefix_caching", "kv_cache_dtype", "quantization", "language_model_only")),
    "enable_expert_parallel": None,  # without which a server may be unable to split the experts
}
SHARE = 0.92  # later releases would take all of a GPU, and leave none for our capture
SERVED_REQUESTS = 256  # its own default on most cards
IMAGE_CHUNK = 4096  # for some towers, it starts only if a pass holds a whole image or video
GRAPH_BYTES = 1024 * MIB
AS_LONG_AS_FITS = -1  # without it, vLLM refuses to start if its cache cannot hold all of the target's positions


def vllm_budget(demand: Demand) -> Budget:
    given = demand.given(COUNTED)
    least = IMAGE_CHUNK if demand.vision_bytes and "max_num_batched_tokens" not in given else 1
    chunks = demand.chunks("max_num_batched_tokens")
    return best([_with_chunk(demand, given, max(least, chunk)) for chunk in chunks], demand)


def states_of_a_request(keeps_prefixes: bool, proposals: int) -> int:
    return (2 if keeps_prefixes else 1) + proposals


def request_bytes(cache: "CacheSize", tokens: float, ways: int, itemsize: int, states: int, in_flight: int) -> float:
    """Return what one request takes of the cache. A sliding layer keeps its window, and the passes under way."""
    keys = sum(
        count * layer.numbers(ways) * min(tokens, layer.window + in_flight if layer.window else tokens)
        for layer, count in cache.attention.items()
    )
    return itemsize * keys + states * cache.state_bytes / ways


def _with_chunk(demand: Demand, given: dict[str, Any], chunk: int) -> Budget:
    request, token = _cache_costs(demand, given.get("enable_prefix_caching", demand.use != "capture"))
    fixed = demand.weight_bytes + demand.process_bytes + GRAPH_BYTES + chunk * demand.activation_bytes
    fixed += IMAGE_SHARE * demand.card_bytes if demand.vision_bytes else 0
    share = given.get("gpu_memory_utilization", SHARE)
    room = share * demand.card_bytes - fixed
    fewest_tokens = demand.longest + SPARE_TOKENS

    # Each request's block must have a place in a pass.
    wanted = min(demand.wanted("max_num_seqs", SERVED_REQUESTS), max(1, chunk // (2 * _proposals(demand) + 2)))
    each = request + demand.logit_bytes
    if "kv_cache_memory_bytes" in given:
        room, each = given["kv_cache_memory_bytes"], request
    slots = given.get("max_num_seqs") or demand.slots(wanted, room, each, token)
    arguments: dict[str, Any] = {
        "gpu_memory_utilization": share,
        "max_model_len": AS_LONG_AS_FITS,
        "max_num_seqs": slots,
        "max_num_batched_tokens": chunk,
    }
    if demand.options.get("enable_chunked_prefill") is False:  # then a pass must be as long as its context
        del arguments["max_num_batched_tokens"]
    logits = slots * demand.logit_bytes
    cache = given.get("kv_cache_memory_bytes", room - logits)
    if demand.beside_trainer and not given.keys() & {"gpu_memory_utilization", "kv_cache_memory_bytes"}:
        # With a size for its cache, it does not measure the free memory, which the trainer keeps changing.
        cache = arguments["kv_cache_memory_bytes"] = int(slots * request + (fewest_tokens + 2 * chunk) * token)
        arguments["gpu_memory_utilization"] = min(SHARE, round((fixed + logits + cache) / demand.card_bytes, 3))
    arguments |= given

    least = fixed + logits + max(cache, request + fewest_tokens * token)
    if not demand.beside_trainer and "kv_cache_memory_bytes" not in given:
        least = (fixed + (logits if "max_num_seqs" in given else demand.logit_bytes) + request) / share
        least += fewest_tokens * token / share
    longest = max(0, int((cache - request) / token) - SPARE_TOKENS)
    if isinstance(limit := arguments["max_model_len"], int) and limit > 0:
        longest = min(longest, limit) if limit <= longest else 0  # it would not start
    requests = min(slots, max(1, int(cache / (request + min(demand.longest, SPARE_TOKENS) * token))))
    tokens = max(0, int((cache - requests * request) / token))
    return Budget(arguments=arguments, least_bytes=least, requests=requests, tokens=tokens, longest=longest)


def _proposals(demand: Demand) -> int:
    """It captures as if it drafted one token."""
    return demand.served.proposals if demand.served else int(demand.use == "capture")


def _cache_costs(demand: Demand, keeps_prefixes: bool) -> tuple[float, float]:
    """Return the bytes of a request and of a token.

    Where layers are of several kinds, vLLM puts them in groups of one size, and pads the last group of each kind.
    """
    cache = demand.target.cache
    layers = [(count, layer.numbers(demand.ways) * demand.cache_itemsize) for layer, count in cache.attention.items()]
    layers += [(demand.drafter_layers, demand.drafter_layer_bytes)] if demand.served else []
    is_mixed = cache.recurrent_layers or cache.window or (demand.served and demand.served.sliding_window)
    group = min(filter(None, [cache.recurrent_layers, *(count for count, _ in layers)])) if is_mixed else 1

    def padded(count: int) -> int:
        return group * math.ceil(count / group)

    token = sum(padded(count) * size for count, size in layers)
    if demand.use == "capture":  # the taps are one more layer, whose pages may be half empty
        token += demand.captured_bytes * (2 * group if is_mixed else 1)
    # Every layer's page is as large as a state, and a request leaves its last page of keys partly empty.
    page = cache.state_bytes / max(1, cache.recurrent_layers) / demand.ways
    states = padded(cache.recurrent_layers) * states_of_a_request(keeps_prefixes, _proposals(demand))
    return page * (states + sum(padded(count) for count, _ in layers)), max(1, token)
