"""The user's own datasets as loaders."""

import hashlib
import math
import multiprocessing
import re
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import tee
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import Subset, TensorDataset

from trainer.config import Config, flattened
from trainer.data.collation import Collation
from trainer.data.generators import find_generators, report_unseeded, seed_generators
from trainer.data.iterables import InOrder, StreamCursor, is_stream, listed
from trainer.data.loader import Batch, default_workers, fetched, on_device
from trainer.data.module import DataModule
from trainer.data.sampler import Request, make_sampler
from trainer.data.shared_memory import in_private_memory
from trainer.errors import UserError
from trainer.utils import log, some_of
from trainer.utils.seeding import Stream, derive, seed_globals

_FINGERPRINTED_SAMPLES = 16


@dataclass
class _Reader:
    dataset: Any
    collation: Collation
    seed: int
    own_generators: Sequence[Any] = ()
    relabel: torch.Tensor | None = None  # the training set's number for each of this one's classes
    cursor: StreamCursor | None = None

    @property
    def takes_whole_batches(self) -> bool:
        return type(self.dataset) is TensorDataset and self.collation.collate is None

    def samples(self, request: Request) -> list[Any]:
        if self.cursor:
            return self.cursor.take(request)
        return [self._sample(request.epoch, key) for key in request.keys.tolist()]

    def __call__(self, request: Request) -> tuple[Any, Any]:
        if self.takes_whole_batches:
            batch = self.collation.split(self.dataset[torch.from_numpy(request.indices)])
        else:
            samples = self.samples(request)
            with in_private_memory():
                batch = self.collation(samples)
        if self.relabel is None:
            return batch[0], batch[1]
        if not isinstance(batch[1], torch.Tensor) or batch[1].is_floating_point():
            raise UserError(
                "val_data lists its classes in another order than train_data does. Give both the same list."
            )
        return batch[0], self.relabel[batch[1].long()]

    def _sample(self, epoch: int, key: int) -> Any:
        # This makes the dataset's own random transforms a function of the seed, the epoch and the sample.
        seed_globals(seed := derive(self.seed, Stream.SAMPLE, epoch, key))
        seed_generators(self.own_generators, seed)
        return self.dataset[key % len(self.dataset)]


@dataclass
class DatasetLoader:
    reader: _Reader
    workers: int
    device: torch.device
    stream: tuple[int, int] | None = None  # for an iterable dataset: the run's steps, and its batch size

    def __len__(self) -> int:
        return math.prod(self.stream) if self.stream else len(self.reader.dataset)

    def _started(self, reader: _Reader) -> _Reader:
        if not self.stream:
            return reader
        return replace(reader, cursor=StreamCursor(reader.dataset, reader.seed, self.stream[1]))

    def batches(self, requests: Iterable[Request], prefetch: bool = True) -> Generator[Batch, None, None]:
        reader, workers = self._started(self.reader), self.workers if prefetch else 0
        with closing(fetched(reader, requests, workers, self.device.type == "cuda")) as items:
            kept, sent = tee(items)
            for there, here in zip(on_device(sent, self.device), kept, strict=True):
                yield Batch(there[0], there[1], Batch(*here))

    def first_samples(self) -> list[Any]:
        return self._started(self.reader).samples(Request(0, np.arange(2)))

    def seed_own_generators(self, config: Config) -> None:
        """Takes over the generators that the dataset holds, if it draws from any."""
        if self.stream or self._repeats():
            return
        self.reader.own_generators = find_generators(self.reader.dataset)
        if not self._repeats():
            report_unseeded("The dataset", config)

    def _repeats(self) -> bool:
        reader = replace(self.reader, relabel=None)
        return self._probe(reader) == self._probe(reader)

    def fingerprint(self) -> str:
        plain = replace(self.reader, own_generators=(), relabel=None)
        first, second = self._probe(plain), self._probe(plain)
        if self.stream and first != second:
            log.warning(
                "The stream gives other samples each time that it starts, so a resume gives another run. "
                "Let it draw from the global generator of torch, NumPy or Python, or from a seeded one."
            )
        # A dataset with a generator of its own gives other values each time, and is known by its length alone.
        length = "stream" if self.stream else len(self)
        return hashlib.sha256(f"{length} {first if first == second else ''}".encode()).hexdigest()[:16]

    def _probe(self, reader: _Reader) -> list[str]:
        """Describes a few samples, coarsely enough that another machine's rounding gives the same text."""
        last = _FINGERPRINTED_SAMPLES - 1 if self.stream else len(self) - 1
        indices = np.unique(np.linspace(0, last, _FINGERPRINTED_SAMPLES).astype(np.int64))
        leaves = tree_leaves(self._started(reader)(Request(0, indices)))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        return [f"{tuple(tensor.shape)} {(tensor * 1).cpu().abs().double().sum():.4g}" for tensor in tensors]


def _labels_of(dataset: Any) -> np.ndarray | None:
    """Returns the class indices, where the dataset has them at hand as torchvision's do."""
    if isinstance(dataset, Subset):
        whole = _labels_of(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices)]
    targets = dataset.tensors[-1] if type(dataset) is TensorDataset else getattr(dataset, "targets", None)
    try:
        labels = np.asarray(targets.cpu() if isinstance(targets, torch.Tensor) else targets)
    except (TypeError, ValueError, RuntimeError):
        return None
    return labels if labels.shape == (len(dataset),) and labels.dtype.kind in "iu" and labels.min() >= 0 else None


def _classes(dataset: Any) -> Iterable[Any]:
    return () if (classes := getattr(dataset, "classes", None)) is None else classes


def _whole(dataset: Any) -> tuple[Any, np.ndarray]:
    """Returns the dataset that a Subset is taken from, with the indices within it."""
    if not isinstance(dataset, Subset):
        return dataset, np.arange(len(dataset))
    whole, indices = _whole(dataset.dataset)
    return whole, indices[np.asarray(dataset.indices)]


def _file_of(dataset: Any, index: int) -> str | None:
    """torchvision's folders list their files, and other datasets say nothing of them."""
    whole, indices = _whole(dataset)
    return str(whole.samples[indices[index]][0]) if hasattr(whole, "imgs") and hasattr(whole, "samples") else None


def _shared_samples(val: Any, train: Any) -> int | None:
    """Counts those that are in both, if the two are parts of one dataset."""
    (own, own_indices), (theirs, their_indices) = _whole(val), _whole(train)
    if own is not theirs:
        return None
    if twice := int(np.isin(own_indices, their_indices).sum()):
        log.warning(
            f"{twice:,} of the {len(val):,} validation samples are training samples too, which raises the score."
        )
    return twice


def _match(val: DatasetLoader, train: Any) -> None:
    """Matches the classes by name, because a class that one folder lacks shifts ImageFolder's numbers."""
    names, known = ([str(name) for name in _classes(_whole(dataset)[0])] for dataset in (val.reader.dataset, train))
    if known and (unknown := [name for name in names if name not in known]):
        raise UserError(f"val_data has classes that train_data lacks: {some_of(unknown)}. Rename or remove them.")
    if known and names != known[: len(names)]:
        val.reader.relabel = torch.tensor([known.index(name) for name in names])


def named_sets(val: Any) -> dict[str, Any] | None:
    return dict(val) if isinstance(val, Mapping) and all(isinstance(name, str) for name in val) else None


def prepare_datasets(
    config: Config, device: torch.device, cores: int, train: Any, val: Any, collation: Collation
) -> DataModule:
    ignored = config.data.model_dump(exclude={"workers", "modality"}, exclude_defaults=True)
    if ignored or config.augment.model_dump(exclude_defaults=True) not in ({}, {"preset": "none"}):
        raise UserError(
            "With train_data, the dataset does its own reading and augmentation. "
            "Remove the config's data and augment keys (data.workers may stay), or pass no train_data."
        )

    def loader(name: str, dataset: Any) -> DatasetLoader:
        stream = _stream_length(config) if is_stream(dataset) and name == "train_data" else None
        if not stream:
            dataset = listed(name, dataset) if is_stream(dataset) else dataset
            check_dataset(name, dataset)
        reader = _Reader(dataset, collation, config.seed, find_generators(dataset, only_albumentations=True))
        workers = config.data.workers
        if workers == "auto":
            # Without fork, a worker would import the user's script again.
            start_method = (
                multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
            )
            workers = default_workers(cores, device) if start_method == "fork" and not reader.takes_whole_batches else 0
        made = DatasetLoader(reader, min(workers, 1) if stream else workers, device, stream)
        made.seed_own_generators(config)
        return made

    train_loader, named = loader("train_data", train), named_sets(val)
    if misnamed := [name for name in named or () if not re.fullmatch(r"[\w.-]+", name)]:
        raise UserError(f"val_data has a set named {misnamed[0]!r}. Use letters, digits, dots, - and _.")
    val_loader = loader("val_data", val) if val is not None and named is None else None
    named_loaders = {name: loader(f"val_data[{name!r}]", one) for name, one in (named or {}).items()}
    shared = []
    for one in () if train_loader.stream else filter(None, (val_loader, *named_loaders.values())):
        _match(one, train)
        shared += [] if (count := _shared_samples(one.reader.dataset, train)) is None else [count]
    samples = train_loader.first_samples()
    unused, classes = collation.unused_columns(samples[0]), getattr(train, "classes", None)
    has_mappings = isinstance(collation.collated(samples), Mapping)
    labels = None if train_loader.stream else _labels_of(train)
    return DataModule(
        train=train_loader,
        sampler=InOrder(len(train_loader)) if train_loader.stream else make_sampler(config, len(train), labels),
        labels=labels,
        name_of=partial(_file_of, train),
        val=val_loader,
        named_val=named_loaders,
        overlap={"val_samples_in_train": sum(shared)} if shared else {},
        classes=None if classes is None else [str(name) for name in classes],
        description=f"from a {type(train).__name__}",
        notes=(f"The model does not take these columns, which are left out: {some_of(unused)}.",) if unused else (),
        is_stream=bool(train_loader.stream),
        has_mappings=has_mappings,
        rate_names=("samples_per_second", "images_per_second")[: 1 if has_mappings or train_loader.stream else 2],
    )


def check_dataset(name: str, dataset: Any) -> None:
    if isinstance(dataset, str) or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise UserError(
            f"{name} is a {type(dataset).__name__}. Pass a dataset with __len__ and __getitem__, or one whose "
            "__iter__ starts it anew (for a DataLoader, its .dataset)."
        )
    if splits := named_sets(dataset):
        raise UserError(f"{name} has the parts {some_of(splits)}. Pass one of them.")
    if len(dataset) == 0:
        raise UserError(f"{name} is empty. Pass a dataset with at least one sample.")


def _stream_length(config: Config) -> tuple[int, int]:
    by_epoch = [key for key, value in flattened(config).items() if "epoch" in key.rpartition(".")[2] and value]
    if by_epoch or not config.train.steps:
        keys = some_of(f"{key.replace('epochs', 'steps')} for {key}" for key in by_epoch)
        raise UserError(f"train_data is a stream, which has no epochs. Count in steps: set {keys}.")
    if config.train.sampling != "shuffle" or config.train.repeats > 1:
        key = "train.repeats" if config.train.repeats > 1 else "train.sampling"
        raise UserError(f"train_data is a stream, which is read in its own order. Remove {key}.")
    if config.train.batch_size == "auto":
        raise UserError("train_data is a stream, whose size is not known. Set train.batch_size to a number.")
    return config.train.steps, config.train.batch_size
