"""Where records come from: a file, a folder, a glob, or a data set on the Hub."""

import glob
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from pipeline.data.reading.columns import Columns
from pipeline.data.reading.formats import SUFFIXES, Record, read_file
from pipeline.data.reading.splits import files_of_split
from pipeline.errors import UserError, first_line, require
from pipeline.files import digest, file_digest
from pipeline.hub import looks_like_hub_id

PRESETS = {
    "gsm8k": "openai/gsm8k:main:test",
    "math500": "HuggingFaceH4/MATH-500::test",
    "humaneval": "openai/openai_humaneval::test",
    "mbpp": "google-research-datasets/mbpp:sanitized:test",
    "mt_bench": "HuggingFaceH4/mt_bench_prompts::train",
}
# What `datasets`, and blockdraft itself, save beside the records.
NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "summary.json"}


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[Path, ...] = ()
    hub: tuple[str, str | None, str] | None = None  # id, config, split
    limit: int | None = None
    encoding: str = "utf-8"
    left_out: tuple[Path, ...] = ()  # the files of its folder's other splits

    def records(self, columns: Columns) -> Iterator[Record]:
        if self.hub is not None:
            records = (Record(f"{self.name} row {number}", row) for number, row in enumerate(self._data_set, 1))
            return islice(records, self.limit)
        return islice((record for file in self.files for record in read_file(file, self.encoding, columns)), self.limit)

    def fingerprint(self) -> str:
        """Return a digest that changes whenever the records, or the names that they are reported under, might."""
        content = [(str(file), file_digest(file)) for file in self.files] or self._data_set._fingerprint
        return digest([content, self.limit, self.encoding])

    @cached_property
    def _data_set(self) -> Any:
        import datasets

        assert self.hub is not None
        try:
            rows = datasets.load_dataset(self.hub[0], self.hub[1], split=self.hub[2])
        except Exception as error:  # datasets passes on whatever its loaders and the network raise
            raise UserError(
                f"{self.hub[0]} is not a file here and could not be loaded from the Hub ({first_line(error)}). "
                "Check the spelling, the config and the split; for a private data set, set HF_TOKEN."
            ) from error
        for name, feature in rows.features.items():
            kind = type(feature).__name__
            require(
                kind not in ("Image", "Audio", "Video"), f"{self.name}: {name} holds {kind.lower()}s. Use text only."
            )
        return rows


def find_source(
    path: str,
    key: str = "data.path",
    config: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    encoding: str = "utf-8",
    is_output: Callable[[Path], bool] | None = lambda file: False,
) -> Source:
    """Find a file, folder, glob, preset or `id:config:split`. `key` is the setting that `path` came from.

    `is_output` tells the files that are not data. With None, all of a folder is read, as runs of format 1 did.
    """
    local = Path(path).expanduser()
    if local.is_file():
        return Source(local.name.partition(".")[0], (local.resolve(),), limit=limit, encoding=encoding)
    if (local / "dataset_dict.json").exists():
        require(split and (local / split).is_dir(), f"{key}: {path} holds several splits. Give the folder of one.")
        local /= str(split)
    if local.is_dir() or glob.has_magic(path):
        found = _files_in(local) if local.is_dir() else map(Path, glob.glob(str(local), recursive=True))
        files = [file for file in found if file.is_file() and not (is_output and is_output(file))]
        require(files, f"{key}: {path} holds no data files. Give files that end in {', '.join(SUFFIXES)}.")
        chosen = files_of_split(local, files, split, key) if is_output and local.is_dir() else files
        in_order = sorted((file.resolve() for file in chosen), key=_natural_order)
        left_out = tuple(sorted(set(files) - set(chosen)))
        return Source(local.name, tuple(in_order), limit=limit, encoding=encoding, left_out=left_out)
    hub_id, own_config, own_split = [*PRESETS.get(path, path).split(":", 2), "", ""][:3]
    require(
        looks_like_hub_id(hub_id) and Path(hub_id).suffix.lower() not in (*SUFFIXES, ".gz"),
        f"{key}: there is no file or folder {path}. Give a path, a glob, a Hub id or one of {', '.join(PRESETS)}.",
    )
    require(
        own_split or split, f"{key}: {path} names no split. Write it as id:config:split, where config may be empty."
    )
    return Source(path, hub=(hub_id, own_config or config, own_split or str(split)), limit=limit, encoding=encoding)


def _files_in(folder: Path) -> Iterator[Path]:
    for file in folder.rglob("*"):
        hidden = any(part.startswith(".") for part in file.relative_to(folder).parts) or file.match("cache-*.arrow")
        if file.name.lower().removesuffix(".gz").endswith(SUFFIXES) and file.name not in NOT_DATA and not hidden:
            yield file


def _natural_order(file: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(file))]
