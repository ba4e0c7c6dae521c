"""Iterable datasets. Every process reads the whole stream and keeps its own samples, so any layout gets the same."""

from collections import deque
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils import worker

from trainer.data.sampler import Request, Sampler
from trainer.errors import UserError
from trainer.utils import seeding
from trainer.utils.patching import replaced

_MOST_VALIDATION_SAMPLES = 1_000_000


def is_stream(dataset: Any) -> bool:
    if isinstance(dataset, DataLoader | Iterator):  # the first has batches, and the second cannot start again
        return False
    return isinstance(dataset, IterableDataset) or (
        hasattr(dataset, "__iter__") and not hasattr(dataset, "__getitem__")
    )


def listed(name: str, dataset: Any) -> list[Any]:
    """An evaluation must know every sample, to count each once."""
    seeding.seed_globals(0)
    if len(samples := list(islice(dataset, _MOST_VALIDATION_SAMPLES + 1))) > _MOST_VALIDATION_SAMPLES:
        raise UserError(f"{name} is a stream of over {_MOST_VALIDATION_SAMPLES:,} samples. Pass a part of it.")
    return samples


class InOrder(Sampler):
    """A request's indices are places in the stream, and the run is one epoch."""

    def __init__(self, samples: int) -> None:
        self.samples = samples

    def epoch_order(self, epoch: int) -> range:
        return range(self.samples)


class StreamCursor:
    """Reads forward to the places that are asked for. A resume so reads again all that the run has used."""

    def __init__(self, dataset: Any, seed: int, batch_size: int) -> None:
        self._dataset, self._seed, self._read = dataset, seed, 0
        self._samples: Iterator[Any] | None = None
        self._recent: deque[Any] = deque(maxlen=batch_size)  # a process that is one short repeats a micro-batch

    def take(self, request: Request) -> list[Any]:
        self._samples, taken = self._samples or self._for_ever(), []
        with replaced(worker, "_worker_info", None):  # or it might give this worker a part
            for place in request.indices.tolist():
                while self._read <= place:
                    self._seed_for(self._read)
                    self._recent.append(next(self._samples))
                    self._read += 1
                taken.append(self._recent[place - self._read])
        self._seed_for(int(request.indices[-1]))  # the collator may draw too
        return taken

    def _seed_for(self, place: int) -> None:
        seeding.seed_globals(seeding.derive(self._seed, seeding.Stream.SAMPLE, 0, place))

    def _for_ever(self) -> Iterator[Any]:
        for epoch in count():
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(epoch)
            before = self._read
            yield from self._dataset
            if self._read == before:
                raise UserError(
                    f"train_data gives no sample in its pass {epoch + 1}. Each __iter__ must start it anew."
                )
