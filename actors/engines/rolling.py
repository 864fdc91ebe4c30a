"""Keep a serving engine at a fixed number of running requests."""

import time

from actors.engines.protocol import Engine
from pipeline.decoding.requests import DecodeOptions, Generation, Request


def generate_rolling(engine: Engine, requests: list[Request], options: DecodeOptions) -> list[Generation]:
    done: dict[str, Generation] = {}
    started: dict[str, float] = {}
    while len(done) < len(requests):
        while len(started) < min(len(requests), len(done) + options.batch_size):
            key = str(len(started))
            started[key] = time.perf_counter()
            engine.submit(key, requests[int(key)], options)
        for key, generation in engine.collect().items():
            generation.started = started[key]
            generation.ended = time.perf_counter()
            done[key] = generation
    return [done[key] for key in started]
