"""Two micro-batches in flight: the engine fills one capture buffer while Ray stores the other."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import accumulate

from torch import Tensor

from actors.capture import Capture, Receipt
from actors.capture_buffer import FINITE, UNWRITTEN, CaptureBuffer
from actors.engines.protocol import Engine
from actors.runtime.pulse import BEAT_SECONDS, Pulse
from pipeline.blocks import Crop
from pipeline.data.feature_cache import FeatureCache
from pipeline.data.sampling.feeds import Bundle

BUFFERS = 2
FEWEST_ROWS = 256
MOST_SPARE_ROWS = 8192
REMEMBERED = 16  # captures, for the largest of which a buffer keeps its size


class Capturing:
    def __init__(
        self, engine: Engine, taps: int, hidden: int, dtype: str, cache: FeatureCache | None, pulse: Pulse
    ) -> None:
        self.engine = engine  # its owner replaces it when it starts another
        self._cache = cache
        self._pulse = pulse
        self._layout = (taps, hidden, dtype)
        self._thread = ThreadPoolExecutor(1)
        self._free = [CaptureBuffer.new(FEWEST_ROWS, *self._layout) for _ in range(BUFFERS)]
        self._lent: CaptureBuffer | None = None  # the last capture that was returned lies in it
        self._waiting: deque[Bundle] = deque()
        self._recent_rows: deque[int] = deque(maxlen=REMEMBERED)
        self._begun: deque[tuple[CaptureBuffer, Future[tuple[Receipt, Capture]]]] = deque()

    def begin(self, bundle: Bundle) -> None:
        self._waiting.append(bundle)
        self._move_on()

    def finish(self) -> tuple[Receipt, Capture]:
        """Return the oldest capture. It is valid until the next call, by when Ray has copied it into the store."""
        self._move_on()
        self._lent, result = self._begun.popleft()
        shown = (0, int(self._lent.progress))
        while not wait([result], BEAT_SECONDS).done:
            before, shown = shown, (int((self._lent.status != UNWRITTEN).sum()), int(self._lent.progress))
            if shown != before:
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
            bundle = self._waiting.popleft()
            buffer = self._with_room(self._free.pop(), sum(crop.rows for crop in bundle))
            self._begun.append((buffer, self._thread.submit(self._fill, buffer, bundle)))

    def _with_room(self, buffer: CaptureBuffer, rows: int) -> CaptureBuffer:
        """Return a buffer with room for these rows. One that grew for an outlier shrinks again some captures later."""
        self._recent_rows.append(rows)
        if rows <= buffer.address.tokens <= 2 * max(self._recent_rows) + MOST_SPARE_ROWS:
            return buffer
        size = min(1 << (max(rows, FEWEST_ROWS) - 1).bit_length(), rows + -rows % MOST_SPARE_ROWS)
        other = CaptureBuffer.new(size, *self._layout)
        buffer.close()
        return other

    def _fill(self, buffer: CaptureBuffer, bundle: Bundle) -> tuple[Receipt, Capture]:
        *starts, rows = accumulate((crop.rows for crop in bundle), initial=0)
        missing = {
            start: crop
            for start, crop in zip(starts, bundle, strict=True)
            if not (self._cache and self._cache.get(crop, _places(buffer, start, crop.rows)))
        }
        again = self._capture(missing, buffer)
        not_finite = self._capture(again, buffer)  # they get a second try
        receipt = Receipt(
            target_tokens=sum(len(crop.input_ids) for crop in (*missing.values(), *again.values())),
            cached=frozenset(place for place, start in enumerate(starts) if start not in missing),
            not_finite=frozenset(place for place, start in enumerate(starts) if start in not_finite),
        )
        return receipt, Capture.of(*_places(buffer, 0, rows))

    def _capture(self, samples: dict[int, Crop], buffer: CaptureBuffer) -> dict[int, Crop]:
        """Return the samples whose states are not finite."""
        if not samples:
            return {}
        buffer.status.fill_(UNWRITTEN)
        self.engine.capture(samples, buffer)
        not_finite = {}
        for start, crop in samples.items():
            if (buffer.status[start : start + crop.rows] != FINITE).any():
                not_finite[start] = crop
            elif self._cache:
                self._cache.put(crop, _places(buffer, start, crop.rows))
        return not_finite


def _places(buffer: CaptureBuffer, start: int, rows: int) -> list[Tensor]:
    return [buffer.features[start : start + rows], buffer.final_hidden[start : start + rows]]
