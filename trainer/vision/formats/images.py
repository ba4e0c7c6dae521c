"""Images, as the `Formats` that the data layer asks."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from trainer.config import Config
from trainer.data.files import Blobs
from trainer.data.reading import Formats, Reading
from trainer.data.records import Labels, Split, SplitOpeners
from trainer.data.splits.opening import Splits, needs_the_whole_set
from trainer.data.unreadable import Unreadable
from trainer.errors import UserError
from trainer.modality import modality_name
from trainer.storage.cache import CacheError
from trainer.utils import log
from trainer.vision.decoding.decode import SIGNATURE, Decoding
from trainer.vision.decoding.depth import choose_decoding
from trainer.vision.decoding.pack import Pack
from trainer.vision.decoding.screening import screened
from trainer.vision.decoding.shrinking import Shrinking
from trainer.vision.encoded import EncodedSource, StreamedSource
from trainer.vision.formats import downloads, recognise
from trainer.vision.formats.arrays import IMAGE_NAMES, as_images
from trainer.vision.formats.companions import companions
from trainer.vision.formats.listing import IMAGE_EXTENSIONS
from trainer.vision.source import ArraySource, Source


class ImageFormats(Formats):
    noun = "images"
    set_names = (downloads.DIGITS, *downloads.NAMED_SETS)
    column_names = (*IMAGE_NAMES, "path", "filepath", "file", "filename", "imagepath")
    extensions, stream_class = IMAGE_EXTENSIONS, StreamedSource
    companions = staticmethod(companions)

    def __init__(
        self,
        config: Config,
        recorded: Mapping[str, Any] | None = None,
        packing: Literal["no", "wanted", "required"] = "no",
        decoding: Decoding | None = None,
    ) -> None:
        """`recorded` is the preprocessing of the weights that a run goes on from, and `decoding` a trained model's."""
        self._config, self._recorded, self._packing, self._decoding = config, recorded, packing, decoding

    def open_path(self, path: Path, reading: Reading) -> SplitOpeners:
        return recognise.open_path(path, reading)

    def open_files(self, files: Sequence[Path], reading: Reading) -> SplitOpeners:
        return recognise.open_files(files, None, reading)

    def open_named(self, name: str, reading: Reading) -> SplitOpeners:
        return downloads.open_named(name, reading)

    def is_sample(self, content: bytes) -> bool:
        return SIGNATURE.match(content) is not None

    def from_files(self, blobs: Blobs, labels: Labels) -> EncodedSource:
        return EncodedSource(blobs, labels)

    def from_array(self, array: np.ndarray, labels: Labels, where: str, reading: Reading) -> Source:
        return ArraySource(as_images(array, labels.values.shape, where, reading), labels, where)

    def prepare(
        self, split: Split, source: Source, screening: bool | str, reading: Reading
    ) -> tuple[Source, list[Unreadable]]:
        if source.decoding:
            self._decoding = self._decoding or choose_decoding(source.sample(), self._config, self._recorded)
            source.decode_with(self._decoding)
        if split == "train" and reading.strict and (reading.shrink_to or reading.jpeg_quality):
            _shrink(source, reading)
        if not isinstance(source, EncodedSource):
            return source, []
        # The test split is read once.
        if (
            self._packing != "no"
            and reading.pack
            and split != "test"
            and (split, reading.decode) != ("train", "device")
        ):
            self._use_pack(source, reading)
        had_transparency = source.has_transparency
        source, unreadable = screened(source, reading, screening)
        if source.pack and source.has_transparency != had_transparency:
            self._use_pack(source, reading)
        return source, unreadable

    def _use_pack(self, source: EncodedSource, reading: Reading) -> None:
        try:
            source.use_pack(reading)
        except CacheError as error:
            if self._packing == "required":
                raise
            log.warning(f"{error} Until then, the images are not packed.")


def _shrink(source: Source, reading: Reading) -> None:
    keys = "data.shrink_to and data.jpeg_quality"
    if source.is_streamed:
        raise needs_the_whole_set("data.shrink_to" if reading.shrink_to else "data.jpeg_quality")
    if not isinstance(source, EncodedSource):
        raise UserError(f"{keys} are for image files, and {reading.source} holds arrays. Remove them.")
    if reading.alpha == "keep" or any(depth.has_bands for depth in source.depths):
        raise UserError(f"{keys} are for grey and colour images. Remove them.")
    source.shrinking = Shrinking(reading.shrink_to, reading.jpeg_quality)


def packed_splits(splits: Splits[Source]) -> dict[Split, tuple[Pack, EncodedSource]]:
    """Returns the splits that have a pack."""
    return {k: (one.pack, one) for k, one in splits.opened.items() if isinstance(one, EncodedSource) and one.pack}


def check_images(config: Config, command: str) -> None:
    if modality_name(config.data.modality) != "images":
        raise UserError(f"`trainer data {command}` is for images, and data.modality is {config.data.modality}.")
