"""Two micro-batches in flight: the engine fills one capture buffer while Ray stores the other."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import pairwise

from torch import Tensor

from actors.capture import Capture, Receipt
from actors.capture_buffer import FINITE, UNWRITTEN, CaptureBuffer
from actors.engines.protocol import Engine
from actors.runtime.pulse import BEAT_SECONDS, Pulse
from pipeline.blocks import Ints, MicroBatch
from pipeline.data.feature_cache import FeatureCache

BUFFERS = 2
FEWEST_TOKENS = 256


class Capturing:
    def __init__(
        self, engine: Engine, taps: int, hidden: int, dtype: str, cache: FeatureCache | None, pulse: Pulse
    ) -> None:
        self.engine = engine  # its owner replaces it when it starts another
        self._cache = cache
        self._pulse = pulse
        self._layout = (taps, hidden, dtype)
        self._thread = ThreadPoolExecutor(1)
        self._free = [CaptureBuffer.new(FEWEST_TOKENS, *self._layout) for _ in range(BUFFERS)]
        self._lent: CaptureBuffer | None = None  # the last capture that was returned lies in it
        self._waiting: deque[MicroBatch] = deque()
        self._begun: deque[tuple[CaptureBuffer, Future[tuple[Receipt, Capture]]]] = deque()

    def begin(self, batch: MicroBatch) -> None:
        self._waiting.append(batch)
        self._move_on()

    def finish(self) -> tuple[Receipt, Capture]:
        """Return the oldest capture. It is valid until the next call, by when Ray has copied it into the store."""
        self._move_on()
        self._lent, result = self._begun.popleft()
        written = 0
        while not wait([result], BEAT_SECONDS).done:
            before, written = written, int((self._lent.status != UNWRITTEN).sum())
            if written != before:
                self._pulse.beat()
        return result.result()

    def close(self) -> None:
        self._thread.shutdown()
        self._waiting.clear()
        self._move_on()
        for buffer in (*self._free, *(buffer for buffer, _ in self._begun)):
            buffer.close()

    def _move_on(self) -> None:
        if self._lent is not None:
            self._free.append(self._lent)
            self._lent = None
        while self._waiting and self._free:
            batch = self._waiting.popleft()
            buffer = self._with_room(self._free.pop(), len(batch.input_ids))
            self._begun.append((buffer, self._thread.submit(self._fill, buffer, batch)))

    def _with_room(self, buffer: CaptureBuffer, tokens: int) -> CaptureBuffer:
        if tokens <= buffer.address.tokens:
            return buffer
        larger = CaptureBuffer.new(1 << (tokens - 1).bit_length(), *self._layout)
        buffer.close()
        return larger

    def _fill(self, buffer: CaptureBuffer, batch: MicroBatch) -> tuple[Receipt, Capture]:
        samples = {int(start): batch.input_ids[start:stop] for start, stop in pairwise(batch.offsets)}
        missing = {
            start: sample
            for start, sample in samples.items()
            if not (self._cache and self._cache.get(sample, _places(buffer, start, sample)))
        }
        not_finite = self._capture(missing, buffer)
        not_finite = self._capture(not_finite, buffer)  # they get a second try
        receipt = Receipt(finite=not not_finite, cached_samples=len(samples) - len(missing))
        return receipt, Capture.of(*_places(buffer, 0, batch.input_ids))

    def _capture(self, samples: dict[int, Ints], buffer: CaptureBuffer) -> dict[int, Ints]:
        """Return the samples whose states are not finite."""
        if not samples:
            return {}
        buffer.status.fill_(UNWRITTEN)
        self.engine.capture(samples, buffer)
        not_finite = {}
        for start, sample in samples.items():
            if (buffer.status[start : start + len(sample)] != FINITE).any():
                not_finite[start] = sample
            elif self._cache:
                self._cache.put(sample, _places(buffer, start, sample))
        return not_finite


def _places(buffer: CaptureBuffer, start: int, sample: Ints) -> list[Tensor]:
    stop = start + len(sample)
    return [buffer.features[start:stop], buffer.final_hidden[start:stop]]
