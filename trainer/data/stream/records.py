"""Shards as records, whose rows and labels arrive with each request."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from copy import copy
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from trainer.config import Config
from trainer.config.data import DataConfig
from trainer.config.plan import batch_size_for
from trainer.data.files import Blobs, FileRecords, InMemory
from trainer.data.labels.spellings import class_key, unify_spellings
from trainer.data.reading import Reading
from trainer.data.records import MOST_REPLACEMENTS, Labels, Records, SplitOpeners, digest_of, evenly_spaced
from trainer.data.sampler import Request, Sampler, ShardSampler
from trainer.data.stream.catalogue import Catalogue, Decoder, read_catalogue
from trainer.data.stream.index import Index, at_once, find_index, have_versions, in_parallel, probed, version_of
from trainer.data.stream.labels import Encoder
from trainer.data.stream.listing import Listing
from trainer.data.stream.prefetch import Prefetcher
from trainer.data.stream.shards import OpenShard, Shard, ShardReader
from trainer.errors import UserError
from trainer.storage.cache import SHARDS, cache_folder, entry_folder, short_hash
from trainer.storage.eviction import cache_limit, entries, make_room
from trainer.storage.objects import StoredObject
from trainer.storage.shard_cache import ShardCache
from trainer.utils import log
from trainer.utils.seeding import Stream, derive, permutation

_SAMPLED_ROWS = 192
_SHARDS_FOR_A_LANE, _LEAST_LANES, _MOST_LANES = 20, 2, 32
_ALL_BUT_A_FEW = 4  # shards that a cache which other runs have filled still takes


def open_streams(listing: Listing, config: Reading, recorded: Mapping[str, Any]) -> SplitOpeners:
    """`recorded` are the indexes of a run that may have read these shards before."""
    files = [one for own in listing.by_split.values() for one in own]
    limit = cache_limit(config, entries(cache_folder(config)))
    room = make_room(config, min(limit, sum(one.size for one in files)), without=SHARDS)
    least = min(limit, _ALL_BUT_A_FEW * max(one.size for one in files))
    cache = ShardCache(entry_folder(config, SHARDS), max(room, least))

    def open_split(own: list[StoredObject]) -> Records:
        nonlocal config
        reader = ShardReader(listing.client, cache, config)
        key, index = find_index(reader, own, config, recorded)
        source = (config.formats.stream_class or StreamedRecords)(reader, own, key, index, config)
        unify_spellings(source, config, config.known)
        config = config.knowing(source)
        return source

    return {split: partial(open_split, own) for split, own in listing.by_split.items()}


class StreamedRecords(Records):
    is_streamed = is_lazy = True

    def __init__(
        self, reader: ShardReader, files: Sequence[StoredObject], key: str, index: Index, config: Reading
    ) -> None:
        self._reader, self._version, self.index, self._key = reader, version_of(files), index, key
        self._files, self.label_column, self.classes_declared = files, index.fields.labels, bool(index.declared)
        self._own_lists = {files[number]: names for number, names in index.own_lists.items()}
        self._rows: list[np.ndarray] | None = None  # of each shard, if this is one side of a hold-out
        self.classes_present = index.present
        reader.fields, self.lanes = index.fields, 1
        shards, counts = index.shards(files)
        if not shards:
            raise UserError(f"{reader.client.locate(files[0].key)} holds no samples. Write the shards again.")
        self._probed = [shards[number] for number in probed(len(shards))]
        self._surplus: dict[int, int] = {}
        classes = index.classes or list(config.known)
        numbers = {name: number for number, name in enumerate(classes)}
        self._encoder = Encoder(index.kind, classes, numbers, class_key(config), config.has_plain_archives)
        self._use(shards, counts)

    @property
    def recorded(self) -> dict[str, Any]:
        return {self._key: self.index.model_dump(mode="json")}

    def _use(self, shards: list[Shard], counts: np.ndarray) -> None:
        self.shards, self.sizes, self._starts = shards, counts, np.cumsum(counts) - counts
        blank, self.classes = self._encoder.blank, self._encoder.classes
        self.labels = np.broadcast_to(blank, (int(counts.sum()), *blank.shape))
        for name in ("fingerprint", "_sample"):
            vars(self).pop(name, None)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the placeholders for the labels, which would be written out whole."""
        return {name: value for name, value in vars(self).items() if name != "labels"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        blank = state["_encoder"].blank
        vars(self).update(state, labels=np.broadcast_to(blank, (int(state["sizes"].sum()), *blank.shape)))

    def renumber(self, classes: list[str], numbers: Mapping[str, int]) -> None:
        self._encoder = Encoder(self.index.kind, classes, numbers, self._encoder.key, self._encoder.leniently)
        self._use(self.shards, self.sizes)

    def counts(self) -> np.ndarray:
        """The counts are not known. A label that is no class is refused when it comes."""
        return np.zeros(len(self.classes), np.int64)

    def listed(self, config: DataConfig) -> Records:
        """Also corrects the shards' counts, which may have been judged from a few."""
        found = read_catalogue(self._reader, self.shards, self._decoder())
        counts = np.array([len(one.labels) for one in found])
        if self._rows is None and (counts != self.sizes).any():
            actual = {shard.stored: int(count) for shard, count in zip(self.shards, counts, strict=True)}
            self.index = self.index.model_copy(update={"counts": [[actual.get(one, 0)] for one in self._files]})
            found = [one for one in found if one.labels]
            self._use(*self.index.shards(self._files))
            self._probed = [shard for shard in self._probed if shard in self.shards] or self.shards[:1]
        labels = [
            self._label(shard, value, row)
            for shard, one in zip(self.shards, found, strict=True)
            for row, value in enumerate(one.labels)
        ]
        starts = np.cumsum([0, *(len(one.labels) for one in found)])
        own = np.concatenate([s + rows for s, rows in zip(starts, self._rows, strict=False)]) if self._rows else None
        return Catalogue(self, found, labels, own, config)

    def divided(self, held: np.ndarray) -> tuple[Self, Self]:
        def side(marks: np.ndarray) -> Any:
            rows = [np.flatnonzero(own) for own in np.split(marks, self._starts[1:])]
            filled = [number for number, own in enumerate(rows) if len(own)]
            part = self._of_shards(filled, np.array([len(rows[number]) for number in filled]))
            part._rows, part.classes_present = [rows[number] for number in filled], None
            return part

        return side(~held), side(held)

    def _of_shards(self, numbers: list[int], counts: np.ndarray) -> Self:
        (part := copy(self))._use([self.shards[number] for number in numbers], counts)
        part._surplus, part._probed = {}, [shard for shard in self._probed if shard in part.shards] or part.shards[:1]
        return part

    def with_shards_held_out(self, share: float) -> tuple[Self, Self]:
        """Draws the hold-out of `data.split_by=position`. The shards that were probed stay in training."""
        if len(self.shards) < 2:
            raise UserError(
                "A hold-out of a stream is whole shards, and there is one. Give data.val, or set data.holdout=0."
            )
        shuffled = sorted(
            permutation(derive(0, Stream.HOLDOUT), len(self.shards)).tolist(),
            key=lambda n: self.shards[n] in self._probed,
        )
        count = min(max(1, round(share * len(shuffled))), len(shuffled) - 1)
        train, val = (
            self._of_shards(own, self.sizes[own]) for own in map(sorted, (shuffled[count:], shuffled[:count]))
        )
        return train, val

    def sampler(self, config: Config) -> Sampler:
        """The lanes of the sampler follow from the number of shards alone, never from the cache or the layout."""
        if (lanes := config.data.mix_shards) == "auto":
            lanes = min(_MOST_LANES, 2 ** int(np.log2(max(_LEAST_LANES, len(self.shards) / _SHARDS_FOR_A_LANE))))
            if self.index.is_sorted and config.data.archives != "plain":  # or a batch would have few classes
                lanes = len(self.shards)
        batch = batch_size_for(config.train, len(self))
        self.lanes = min(lanes, batch)
        if self.index.is_sorted and self.lanes < min(len(self.shards), batch):
            log.warning(
                f"The shards are sorted by class, and a batch draws on {self.lanes} of them, so it has few "
                "classes, which costs accuracy. Shuffle the samples among the shards, or raise data.mix_shards "
                "and data.cache_mb."
            )
        if (needed := self.lanes * np.mean([shard.bytes for shard in self.shards])) > self._reader.cache.limit:
            log.warning(
                f"The cache has no room for the {self.lanes} shards of a batch, so they are fetched again and again. "
                f"Raise data.cache_mb to {2 * needed / 2**20:,.1f}."
            )
        return ShardSampler(config.seed, self.sizes, batch, self.lanes)

    def _shard_of(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._starts, indices, side="right") - 1

    def supplied(self, requests: Iterable[Request], prefetch: bool) -> Generator[Records, None, None]:
        with closing(Prefetcher(self._reader, self.shards, self.lanes, prefetch)) as shards:
            for request in shards.following(requests, lambda one: np.unique(self._shard_of(one.indices)).tolist()):
                yield self._gathered(request.indices, shards)

    def _gathered(self, indices: np.ndarray, shards: Prefetcher) -> FileRecords:
        numbers, found = self._shard_of(indices), dict[int, tuple[bytes | str, Any]]()
        for number in np.unique(numbers).tolist():
            rows = np.flatnonzero(numbers == number).tolist()
            found.update(
                zip(rows, shards.reading(number, partial(self._read, number, indices[rows].tolist())), strict=True)
            )
        return self._in_memory([found[row] for row in range(len(indices))], indices.tolist())

    def _in_memory(self, samples: list[tuple[bytes | str, Any]], indices: list[int]) -> FileRecords:
        contents, labels = zip(*samples, strict=True)
        blobs = InMemory(list(contents), list(map(self.name, indices)))
        source = self._from_files(blobs, Labels(np.array(labels), self.classes))
        source.is_lazy = True
        return source

    def _from_files(self, blobs: Blobs, labels: Labels) -> FileRecords:
        return FileRecords(blobs, labels)

    def _decoder(self) -> Decoder | None:
        return None

    def _read(self, number: int, indices: list[int], opened: OpenShard) -> list[tuple[bytes | str, Any]]:
        """Returns each sample's content and label, or the reason why it has none."""
        shard, count, found = self.shards[number], len(opened.samples), list[tuple[bytes | str, Any]]()
        if count > self.sizes[number] and self._rows is None:
            self._surplus[number] = count
        for row in (self._row_of(number, index) for index in indices):
            if row >= count:
                reason = f"its shard has only {count:,} samples (data.screen=true counts each shard's)"
                found.append((reason, self._encoder.blank))
                continue
            label = self._label(shard, self._reader.label(shard, opened, row), row)
            image = "it has no label" if label is None else self._reader.content(shard, opened, row)
            found.append(
                (
                    "it has no file of content" if image is None else image,
                    self._encoder.blank if label is None else label,
                )
            )
        return found

    def _row_of(self, number: int, index: int) -> int:
        place = index - int(self._starts[number])
        return place if self._rows is None else int(self._rows[number][place])

    def _label(self, shard: Shard, value: Any, row: int) -> Any:
        declared = self._own_lists.get(shard.stored, self.index.declared)
        return self._encoder(value, f"{self._reader.name(shard)}[{row}]", declared)

    def left_out_beside(self, indices: np.ndarray) -> list[tuple[str, str]]:
        reason = "its shard has more samples than the others (data.screen=true counts each shard's)"
        return [
            (f"{self._reader.name(self.shards[number])}[{row}]", reason)
            for number, count in list(self._surplus.items())
            if self._starts[number] in indices
            for row in range(self.sizes[number], count)
        ]

    def replacements(self, index: int) -> Iterator[int]:
        """Yields samples of the unreadable one's own shard, which is at hand."""
        number = int(self._shard_of(np.array([index]))[0])
        rows = permutation(derive(0, Stream.REPLACEMENT, index), self.sizes[number])[:MOST_REPLACEMENTS]
        return iter((self._starts[number] + rows).tolist())

    def sample(self) -> Records:
        return self._sample

    @cached_property
    def _sample(self) -> FileRecords:
        def read(number: int) -> list[tuple[int, tuple[bytes | str, Any]]]:
            indices = (
                self._starts[number] + evenly_spaced(self.sizes[number], _SAMPLED_ROWS // len(self._probed))
            ).tolist()
            with closing(Prefetcher(self._reader, self.shards, 1, is_ahead=False)) as shards:
                return list(zip(indices, shards.reading(number, partial(self._read, number, indices)), strict=True))

        parts = in_parallel(read, map(self.shards.index, self._probed), at_once(self._reader, self._probed))
        found = [(index, one) for part in parts for index, one in part]
        found = [(index, one) for index, one in found if isinstance(one[0], bytes)] or found
        return self._in_memory([one for _, one in found], [index for index, _ in found])

    def row(self, index: int) -> Any:
        return self._alone(index).row(0)

    def _alone(self, index: int) -> Records:
        [one] = self.supplied([Request(0, np.array([index]))], prefetch=False)
        return one

    def name(self, index: int) -> str:
        number = int(self._starts.searchsorted(index, "right")) - 1
        return f"{self._reader.name(self.shards[number])}[{self._row_of(number, index)}]"

    @cached_property
    def fingerprint(self) -> str:
        shards = [(shard.stored.key.rpartition("/")[2], shard.group) for shard in self.shards]
        rows = "" if self._rows is None else digest_of(np.concatenate(self._rows).astype("<i8").tobytes())
        seen = "" if self._encoder.leniently or have_versions(self._files) else self._sample.fingerprint
        known = f"{self._version} {shards} {self.sizes.tolist()} {self.classes} {self.index.fields}"
        return short_hash(f"{known}{rows}{seen}")

    def content(self) -> bytes:
        return self._version.encode()
