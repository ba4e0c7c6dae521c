"""Writing a checkpoint while training goes on.

Each process has copied its own shard of the state. A thread in each sends its parts of a file to the process that
writes that file. So no process holds the whole of a sharded state, and the files do not depend on the layout.
Processes that reach the first one's store share the writing. Any other needs no store.
"""

import hashlib
import secrets
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from trainer.backend.shards import Key, ShardCopies, Spread, gather, locate
from trainer.checkpoint.format import FROZEN, MODEL, Manifest, TensorFile
from trainer.checkpoint.ownership import MANIFEST
from trainer.checkpoint.store import CheckpointStore, folder_of, path_of
from trainer.checkpoint.tensor_files import file_content
from trainer.distributed.world import World
from trainer.errors import RunError, TrainerError, not_finite
from trainer.storage import Store

_FILE_BYTES = 32 << 20  # a larger tensor gets a file of its own
_SECONDS_AFTER_A_FAILURE = 10


class Writer:
    def __init__(
        self,
        checkpoints: CheckpointStore,
        world: World,
        before_commit: Callable[[], None],
        may_be_infinite: Collection[str],
    ) -> None:
        self._checkpoints, self._world = checkpoints, world.for_background()
        self._before_commit, self._may_be_infinite = before_commit, may_be_infinite
        self._thread: threading.Thread | None = None
        self._store, self._abandoned, self._has_begun = checkpoints.store, False, False
        self._writers: list[int] | None = None
        self.frozen_files: list[TensorFile] = []
        self.error: BaseException | None = None

    def __enter__(self) -> None: ...

    def __exit__(self, failure: type[BaseException] | None, *_details: object) -> None:
        if failure is None:
            return self.wait()
        # The last good state is worth a wait, but the other processes may be gone.
        if self._thread:
            self._thread.join(None if self._world.processes == 1 else _SECONDS_AFTER_A_FAILURE)
        self._abandoned = True

    def start(self, copies: ShardCopies, manifest: Manifest, kept: Collection[int]) -> None:
        """`manifest` lists the files that exist already, and `kept` the steps that stay. Call `wait` first."""
        self._thread = threading.Thread(target=self._work, args=(copies, manifest, kept), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        if self.error:
            raise self.error

    def _work(self, copies: ShardCopies, manifest: Manifest, kept: Collection[int]) -> None:
        step, world = manifest.progress.step, self._world
        try:
            try:
                world.on_main(partial(self._begin, step))
                files = self._write_tensors(copies, step)
                self.frozen_files = self.frozen_files or [file for file in files if file.folder]
                files += manifest.files
                world.on_main(partial(self._commit, manifest.model_copy(update={"files": files})))
            except TrainerError as error:
                if self._has_begun:
                    with suppress(TrainerError):  # gives a full disk its space back
                        (hasty := CheckpointStore(self._store.without_retries())).remove(step)
                        hasty.prune_frozen()
                failure = RunError(f"Step {step} was not saved. {error} The earlier checkpoints are whole.")
                raise world.broadcast(failure) from None  # so none ends the run before the first has cleared up
            world.on_main(partial(self._prune, step, kept))
        except BaseException as failure:
            self.error = failure

    def _begin(self, step: int) -> None:
        self._has_begun = False  # without the lock, nothing may be removed
        self._before_commit()
        self._checkpoints.remove(step)  # what a kill or damage left under this name
        self._has_begun = True

    def _commit(self, manifest: Manifest) -> None:
        self._check_still_wanted()
        self._before_commit()
        self._store.write(f"{folder_of(manifest.progress.step)}/{MANIFEST}", manifest.encode())

    def _prune(self, step: int, kept: Collection[int]) -> None:
        try:
            self._checkpoints.prune(step, kept)
        except TrainerError as error:
            raise RunError(f"Step {step} is saved, but an older checkpoint could not be removed. {error}") from None

    def _write_tensors(self, copies: ShardCopies, step: int) -> list[TensorFile]:
        world, spreads = self._world, locate(copies, self._world)
        if self._writers is None:
            self._writers = _who_shares(self._store, folder_of(step), world)
        written, failure = [], None
        for files in _rounds(spreads, self._writers):
            tensors = gather(copies, spreads, {key: rank for rank, (_, keys) in files.items() for key in keys}, world)
            try:
                if world.rank in files and not failure:  # after a fault it must still send and take the parts
                    written.append(self._write_file(files[world.rank][0], tensors, step))
            except TrainerError as error:
                failure = error
            del tensors  # before the next are gathered
        outcomes = world.all_gather((written, failure))
        if failures := [failed for _, failed in outcomes if failed]:
            raise failures[0]
        return sorted((file for own, _ in outcomes for file in own), key=lambda file: (file.section, file.name))

    def _write_file(self, number: int, tensors: dict[Key, Tensor], step: int) -> TensorFile:
        self._check_still_wanted()
        for (_, name), tensor in tensors.items():
            if tensor.is_floating_point() and name not in self._may_be_infinite and not _is_finite(tensor):
                raise not_finite(f"{name} is", step)
        content, (section, _) = (
            file_content({name: tensor for (_, name), tensor in tensors.items()}),
            next(iter(tensors)),
        )
        section, folder = (MODEL, f"{FROZEN}-{step:08}") if section == FROZEN else (section, None)
        name, digest = f"{section}-{number:05}.safetensors", hashlib.sha256(content).hexdigest()
        file = TensorFile(name=name, section=section, bytes=len(content), sha256=digest, folder=folder)
        self._store.write(path_of(folder_of(step), file), content)
        return file

    def _check_still_wanted(self) -> None:
        if self._abandoned:
            raise RunError("The run has ended.")


def _is_finite(tensor: Tensor) -> bool:
    """Unlike `isfinite`, this makes no tensor of the same size."""
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())


def _who_shares(store: Store, folder: str, world: World) -> list[int]:
    """Returns the ranks that see the first process's files, and it theirs. Equal paths prove nothing."""
    if world.processes == 1:
        return [0]
    names = world.all_gather(f"{folder}/probe-{secrets.token_hex(16)}")
    world.on_main(partial(store.write, names[0], b"."))
    with suppress(TrainerError):
        if not world.is_main and (hasty := store.without_retries()).read(names[0]):
            hasty.write(names[world.rank], b".")
    world.all_gather(None)

    def found() -> list[int]:
        ranks = [rank for rank, name in enumerate(names) if store.read(name)]
        for rank in ranks:
            store.remove(names[rank])
        return ranks

    return world.on_main(found)


def _rounds(spreads: Mapping[Key, Spread], writers: Sequence[int]) -> Iterator[dict[int, tuple[int, list[Key]]]]:
    """Groups the files that are written side by side. Each writer's rank maps to a file's number and tensors."""
    files: dict[int, tuple[int, list[Key]]] = {}
    numbers = Counter[str]()
    for keys in _grouped(spreads):
        holders = [rank for rank in writers if any(rank in spreads[key].spans for key in keys)] or writers
        if all(rank in files for rank in holders):
            yield files
            files = {}
        files[next(rank for rank in holders if rank not in files)] = numbers[keys[0][0]], keys
        numbers[keys[0][0]] += 1
    yield files


def _grouped(spreads: Mapping[Key, Spread]) -> Iterator[list[Key]]:
    keys: list[Key] = []
    size = 0
    for key, spread in spreads.items():
        if keys and (key[0] != keys[0][0] or size + spread.nbytes > _FILE_BYTES):
            yield keys
            keys, size = [], 0
        keys.append(key)
        size += spread.nbytes
    if keys:
        yield keys
