"""Finding the samples that make a step not finite, by taking it again with half of them, and half of those.

A trial is a dry run of the whole step, in which other samples stand in for those left out. So it works on any backend,
keeps every shape, and also finds a sample whose loss is finite and whose gradient is not.
"""

from collections.abc import Collection
from contextlib import closing
from itertools import cycle, islice

import numpy as np

from trainer.backend.base import Backend
from trainer.config.plan import MicroBatch
from trainer.data import Batch, DataModule, Request
from trainer.engine.step import take_step
from trainer.tasks.base import Task

_MOST_BLAMED = 8


def blamed_samples(
    backend: Backend, data: DataModule, task: Task, step: int, known: Collection[int]
) -> tuple[list[int], bool]:
    """Returns their indices, and whether no sample was found to be sound. Every process must call this.

    `known` have been blamed before, and are tried first. A stream is not searched, as that would read it all again.
    """
    if data.is_stream:
        return [], True
    passes, size = backend.micro_batches, data.sampler.samples
    requests = list(islice(data.sampler.requests(backend.plan, passes, step - 1), len(passes)))
    keys = sorted(
        {int(key) for own in backend.world.all_gather([one.keys for one in requests]) for one in own for key in one}
    )
    suspects = [[key for key in keys if key % size not in known], *([key] for key in keys if key % size in known)]
    groups, sound, blamed = list(filter(None, reversed(suspects))), list[int](), list[int]()
    while groups and len(blamed) < _MOST_BLAMED:
        group = groups.pop()
        stand_ins = dict(zip(sorted(set(keys) - set(group)), cycle(sound or group)))
        if _is_finite(backend, data, task, step, [_exchanged(one, stand_ins, size) for one in requests]):
            sound += group
        elif len(group) == 1:
            blamed += group
        else:
            groups += group[len(group) // 2 :], group[: len(group) // 2]
    return sorted({key % size for key in blamed}) if sound or len(keys) == 1 else [], not sound


def _exchanged(request: Request, stand_ins: dict[int, int], size: int) -> Request:
    keys = np.array([stand_ins.get(key, key) for key in request.keys.tolist()], np.int64)
    return request._replace(indices=keys % size, uses=keys)


def _is_finite(backend: Backend, data: DataModule, task: Task, step: int, requests: list[Request]) -> bool:
    def fetch(micro_batch: MicroBatch) -> Batch:
        return next(batches).part_for(micro_batch, backend.plan)

    with closing(data.train.batches(requests, prefetch=False)) as batches, backend.dry_run() as guard:
        take_step(backend, task, fetch, step)
    return guard.verdict is None
