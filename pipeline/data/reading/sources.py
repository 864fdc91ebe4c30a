"""Where records come from: a file, a folder, a glob, a URL of one of those, or a data set on the Hub."""

import glob
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePath

from pipeline.data.reading.batches import joined, side_of
from pipeline.data.reading.columns import Columns
from pipeline.data.reading.formats import SUFFIXES, read_file
from pipeline.data.reading.hub_data import HubData
from pipeline.data.reading.presets import PRESETS, Preset
from pipeline.data.reading.records import Record, measured_record
from pipeline.data.reading.remote import RemoteFile, files_at, shown
from pipeline.data.reading.splits import files_of_split
from pipeline.data.reading.text_files import COMPRESSIONS, DataFile, plain_name
from pipeline.data.reading.traces import spans_of
from pipeline.errors import require
from pipeline.files import digest
from pipeline.hub import looks_like_hub_id

# What `datasets`, and blockdraft itself, save beside the records.
NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "summary.json"}
File = Path | RemoteFile


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[File, ...] = ()
    hub: HubData | None = None
    limit: int | None = None
    encoding: str = "utf-8"
    left_out: tuple[File, ...] = ()  # the files of its folder's other splits
    preset: Preset | None = None

    @cached_property
    def data_files(self) -> list[DataFile]:
        """The files as they are at the first look, which is what every later one sees."""
        return [
            DataFile(file if isinstance(file, Path) else file.copy, str(file), self.encoding) for file in self.files
        ]

    def records(self, columns: Columns) -> Iterator[Record]:
        if self.hub is None:
            records = joined(record for file in self.data_files for record in read_file(file, columns))
        else:
            values = map(self.preset.ask, self.hub.values()) if self.preset else self.hub.values()
            records = (measured_record(f"{self.name} row {number}", value) for number, value in enumerate(values, 1))
        yield from islice((span for record in records for span in spans_of(record, columns)), self.limit)
        for file in self.data_files:
            file.check_unchanged()

    def fingerprint(self) -> str:
        """Return a digest that changes whenever the records, or the names that they are reported under, might."""
        if self.hub is not None:
            return digest([self.name, self.hub.fingerprint(), self.limit])
        return digest([[(file.name, file.digest()) for file in self.data_files], self.limit, self.encoding])


def with_batches_joined(sources: list[Source]) -> list[Source]:
    """Make one source of a batch's requests and its results, where they are listed side by side."""
    result = sources[:1]
    for source in sources[1:]:
        if {_batch_side(result[-1]), _batch_side(source)} == {"request", "result"}:
            result[-1] = replace(result[-1], files=result[-1].files + source.files)
        else:
            result.append(source)
    return result


def _batch_side(source: Source) -> str | None:
    first_records = (next(read_file(file, Columns()), None) for file in source.data_files)
    sides = {side_of(record) for record in first_records if record}
    return sides.pop() if len(sides) == 1 else None


def find_source(
    path: str,
    key: str = "data.path",
    config: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    encoding: str = "utf-8",
    is_output: Callable[[Path], bool] = lambda file: False,
    revision: str | None = None,
) -> Source:
    """Find a file, folder, glob, URL, preset or `id@revision:config:split`. `key` is the setting that `path` came from.

    `is_output` tells the files that are not data.
    """
    if "://" in path and not path.startswith("file://"):
        url = shown(path).rstrip("/")
        files, left_out = _chosen(url, *files_at(path), split, key)
        return Source(PurePath(url).name.partition(".")[0], files, limit=limit, encoding=encoding, left_out=left_out)
    local = Path(path.removeprefix("file://")).expanduser()
    if local.is_file():
        return Source(local.name.partition(".")[0], (local.resolve(),), limit=limit, encoding=encoding)
    if (local / "dataset_dict.json").exists():
        require(split and (local / split).is_dir(), f"{key}: {path} holds several splits. Give the folder of one.")
        local /= str(split)
    if local.is_dir() or glob.has_magic(path):
        found = local.rglob("*") if local.is_dir() else map(Path, glob.glob(str(local), recursive=True))
        inputs = (file for file in found if file.is_file())
        files, left_out = _chosen(path, inputs, str(local) if local.is_dir() else None, split, key, is_output)
        return Source(local.name, files, limit=limit, encoding=encoding, left_out=left_out)
    name, _, preset_revision = path.partition("@")
    preset = PRESETS.get(name)
    pinned_id, own_config, own_split = [*(preset.path if preset else path).split(":", 2), "", ""][:3]
    hub_id, _, own_revision = pinned_id.partition("@")
    require(
        looks_like_hub_id(hub_id) and Path(hub_id).suffix.lower() not in (*SUFFIXES, *COMPRESSIONS),
        f"{key}: there is no file or folder {path}. Give a path, a glob, a Hub id or one of {', '.join(PRESETS)}.",
    )
    require(
        own_split or split, f"{key}: {path} names no split. Write it as id:config:split, where config may be empty."
    )
    revision = (preset_revision if preset else own_revision) or revision
    hub = HubData(hub_id, own_config or config, own_split or str(split), revision, limit)
    return Source(name if preset else path, hub=hub, limit=limit, preset=preset)


def _chosen(
    path: str,
    found: Iterable[File],
    folder: str | None,
    split: str | None,
    key: str,
    is_output: Callable[[Path], bool] = lambda file: False,
) -> tuple[tuple[File, ...], tuple[File, ...]]:
    """Return the files to read, and those of other splits. Of a folder's, only those that are named as data count."""
    named = {PurePath(str(file).removeprefix(f"{folder}/")): file for file in found}
    named = {name: file for name, file in named.items() if folder is None or _is_data(name)}
    named = {name: file for name, file in named.items() if not (isinstance(file, Path) and is_output(file))}
    require(named, f"{key}: {path} holds no data files. Give files that end in {', '.join(SUFFIXES)}.")
    chosen = files_of_split(path, list(named), split, key) if folder else named
    left_out = tuple(named[name] for name in sorted(named.keys() - chosen))
    return in_natural_order([named[name] for name in chosen]), left_out


def _is_data(name: PurePath) -> bool:
    hidden = any(part.startswith(".") for part in name.parts) or name.match("cache-*.arrow")
    return plain_name(name).endswith(SUFFIXES) and name.name not in NOT_DATA and not hidden


def in_natural_order(files: list[File]) -> tuple[File, ...]:
    def padded(file: File) -> list[str]:
        return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", str(file))]

    return tuple(sorted((file.resolve() if isinstance(file, Path) else file for file in files), key=padded))
