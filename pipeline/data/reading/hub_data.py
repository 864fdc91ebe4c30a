"""Records from a data set on the Hub."""

import json
import re
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from pipeline.data.reading.arrow_files import as_written
from pipeline.errors import UserError, first_line, require
from pipeline.files import file_digest
from pipeline.hub import data_set_commit


@dataclass(frozen=True)
class HubData:
    id: str
    config: str | None
    split: str
    revision: str | None = None
    limit: int | None = None

    def values(self) -> Iterator[dict[str, Any]]:
        features = self._data_set.features
        schema = features.arrow_schema if features else None
        return (as_written(row, schema) for row in self._rows())

    def _rows(self) -> Iterator[dict[str, Any]]:
        if not self._streams:
            yield from self._data_set
            return
        with self._streamed.open(encoding="ascii") as lines:
            yield from map(json.loads, lines)

    def fingerprint(self) -> str:
        return file_digest(self._streamed) if self._streams else str(self._data_set._fingerprint)

    @property
    def _streams(self) -> bool:
        """A split such as `train[:10%]` can only be cut from the whole."""
        return self.limit is not None and re.fullmatch(r"[\w.]+", self.split) is not None

    @cached_property
    def _data_set(self) -> Any:
        import datasets

        commit = data_set_commit(self.id, self.revision)
        try:
            data_set = datasets.load_dataset(
                self.id, self.config, split=self.split, revision=commit, streaming=self._streams
            )
        except Exception as error:  # datasets passes on whatever its loaders and the network raise
            raise self._unreadable(error) from error
        for name, feature in (data_set.features or {}).items():
            kind = type(feature).__name__
            require(kind not in ("Image", "Audio", "Video"), f"{self.id}: {name} holds {kind.lower()}s. Use text only.")
        return data_set

    @cached_property
    def _streamed(self) -> Path:
        """A temporary file of the first records, so that they are fetched once and read as often as needed."""
        data_set = self._data_set
        with tempfile.NamedTemporaryFile("w", encoding="ascii", prefix="blockdraft-", delete=False) as file:
            path = Path(file.name)
            weakref.finalize(self, path.unlink, missing_ok=True)
            try:
                file.writelines(json.dumps(value, default=str) + "\n" for value in islice(data_set, self.limit))
            except Exception as error:
                raise self._unreadable(error) from error
        return path

    def _unreadable(self, error: Exception) -> UserError:
        return UserError(
            f"{self.id} is not a file here and could not be loaded from the Hub ({first_line(error)}). Check the "
            "spelling, the config and the split, and any revision; for a private data set, set HF_TOKEN."
        )
