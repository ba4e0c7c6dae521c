"""Between a backend's state and a checkpoint's tensors."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.backend.base import Backend
from trainer.backend.loss_scale import LossScale
from trainer.backend.shards import Shard, ShardCopies, gather, locate
from trainer.checkpoint.format import (
    EMA,
    EMA_PROCESSES,
    FROZEN,
    GROUPS,
    MODEL,
    OBJECTS,
    OPTIMIZER,
    PROCESSES,
    Manifest,
    TensorFile,
)
from trainer.checkpoint.objects import decode_state
from trainer.checkpoint.ownership import MANIFEST
from trainer.checkpoint.store import folder_of, path_of, read_checked
from trainer.checkpoint.tensor_files import header_of, outlines, tensors_in
from trainer.distributed.world import World
from trainer.models.placeholders import assign, is_placeholder, recipe_of
from trainer.models.recipes import Computed, Deferred
from trainer.models.state import own_tensors
from trainer.optim.state import group_state, restore
from trainer.storage import Store


def copy_state(backend: Backend, constant: Collection[str] = (), left_out: Collection[str] = ()) -> ShardCopies:
    """Copies this process's shards. A run stores the `constant` weights once. Every process must call this."""
    world, buffers = backend.world, backend.buffers
    weights = backend.parameter_shards().items()
    copies = {
        (FROZEN if name in constant else MODEL, name): Shard.copy_of(part.values, part.shape, part.start)
        for name, part in weights
        if name not in left_out
    }
    optimizer, state = backend.optimization.optimizer, (backend.whole_tensors or backend).copy_optimizer_state()
    copies |= {(OPTIMIZER, f"{name}/{key}"): part for (name, key), part in state.items()}
    copies |= {(MODEL, name): Shard.copy_of(value) for name, value in buffers.whole().items() if world.is_main}
    for number, group in enumerate(optimizer.param_groups if world.is_main else ()):
        kept = group_state(optimizer, group)
        copies |= {(GROUPS, f"{number}/{key}"): Shard.copy_of(value) for key, value in kept.items()}
    if backend.ema:
        copies |= {(EMA, name): part for name, part in backend.ema.copy(world.is_main, backend.is_replica).items()}
    if world.processes > 1 and not backend.config.backend.exact:
        # Their mean would do, up to rounding. These make a resume on the same layout bit-identical.
        own = buffers.local()
        copies |= {(PROCESSES, f"{world.rank}/{name}"): Shard.copy_of(own[name]) for name in buffers.finite}
        averaged = backend.ema.own_buffers() if backend.ema else {}
        copies |= {(EMA_PROCESSES, f"{world.rank}/{name}"): Shard.copy_of(value) for name, value in averaged.items()}
    return copies


@torch.no_grad()
def load_weights(model: nn.Module, store: Store, manifest: Manifest, world: World) -> None:
    """Before the backend has the model: ZeRO and FSDP then take their shards from these values."""
    targets, read = own_tensors(model), _Reader(store, manifest, world)
    for file in (file for file in manifest.files if file.section == MODEL):
        for name, value in read(file).items():
            if recipe_of(targets[name]):  # the backend reads it once it has a place for it
                assign(targets[name], read.deferred(file, name, tuple(value.shape), value.dtype))
            elif not is_placeholder(targets[name]):
                targets[name].copy_(value)
    read.forget()


class _Reader:
    """Keeps the last file of each folder, as the tensors are asked for by name. With a `world`, all must ask alike."""

    def __init__(self, store: Store, manifest: Manifest, world: World | None) -> None:
        self._store, self._folder, self._world = store, folder_of(manifest.progress.step), world
        self._last: dict[str | None, tuple[TensorFile, dict[str, Tensor]]] = {}

    def __call__(self, file: TensorFile) -> dict[str, Tensor]:
        if file.folder not in self._last or self._last[file.folder][0] != file:
            self._last.pop(file.folder, None)
            read = partial(read_checked, self._store, self._folder, file)
            views = tensors_in(self._world.read_on_main(read) if self._world else bytearray(read()))
            self._last[file.folder] = file, {name: view.clone() for name, view in views.items()}
        return self._last[file.folder][1]

    def forget(self) -> None:
        self._last.clear()

    def deferred(self, file: TensorFile, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return Deferred(Computed(shape, dtype, partial(self._take, file, name)))

    def _take(self, file: TensorFile, name: str) -> Tensor:
        if name not in self(file):  # it is asked for a second time
            del self._last[file.folder]
        return self(file).pop(name)


def last_saved(store: Store, step: int, section: str) -> dict[str, Tensor]:
    """Returns a section of a checkpoint, of which each tensor is read when it is needed."""
    manifest, found = Manifest.read(store, f"{folder_of(step)}/{MANIFEST}"), dict[str, Tensor]()
    read = _Reader(store, manifest, None)
    for file in (file for file in manifest.files if file.section == section):
        entries = header_of(partial(store.read, path_of(folder_of(step), file)))[0]
        found |= {name: read.deferred(file, name, *outline) for name, outline in outlines(entries).items()}
    return found


@torch.no_grad()
def load_training_state(backend: Backend, store: Store, manifest: Manifest) -> None:
    world = backend.world
    for full_name, value in stored_tensors(store, manifest, OPTIMIZER, world):
        name, _, key = full_name.rpartition("/")
        if name in backend.parameters and backend.parameters[name].requires_grad:
            (backend.whole_tensors or backend).load_optimizer_state(name, key, value)
    for full_name, value in stored_tensors(store, manifest, GROUPS, world):
        number, _, key = full_name.partition("/")
        for group in backend.optimization.optimizer.param_groups[int(number) : int(number) + 1]:
            restore(group, key, value, group["params"][0], fused=False)
    if backend.ema:
        backend.ema.load(stored_tensors(store, manifest, EMA, world))
    if manifest.loss_scale:
        backend.load_loss_scale(LossScale(manifest.loss_scale.scale, manifest.loss_scale.good_steps))
    micro_batches = manifest.run.config["train.batch_size"] // manifest.run.micro_batch_sizes[-1]
    same_layout = (manifest.processes, micro_batches) == (world.processes, backend.plan.micro_batches)
    if same_layout and not backend.config.backend.exact:
        backend.buffers.load(dict(_own(stored_tensors(store, manifest, PROCESSES, world), world)))
        if backend.ema:
            backend.ema.load(_own(stored_tensors(store, manifest, EMA_PROCESSES, world), world))


def load_objects(objects: Mapping[str, Any], store: Store, manifest: Manifest, world: World) -> None:
    for name, stored in stored_tensors(store, manifest, OBJECTS, world):
        if name in objects:
            objects[name].load_state_dict(decode_state(stored))


def gather_ema(backend: Backend) -> dict[str, Tensor]:
    """Returns the moving average on the first process, and nothing on the others. Every process must call this."""
    parts = backend.ema.copy(backend.world.is_main, backend.is_replica) if backend.ema else {}
    copies = {(EMA, name): part for name, part in parts.items()}
    spreads = locate(copies, backend.world)
    return {
        name: tensor for (_, name), tensor in gather(copies, spreads, dict.fromkeys(spreads, 0), backend.world).items()
    }


def _own(tensors: Iterator[tuple[str, Tensor]], world: World) -> Iterator[tuple[str, Tensor]]:
    prefix = f"{world.rank}/"
    return ((name.removeprefix(prefix), value) for name, value in tensors if name.startswith(prefix))


def stored_tensors(store: Store, manifest: Manifest, section: str, world: World) -> Iterator[tuple[str, Tensor]]:
    """The first process reads one file at a time, and passes it on. Each tensor views its file, and is to be copied."""
    for file in manifest.files:
        if file.section == section:
            read = partial(read_checked, store, folder_of(manifest.progress.step), file)
            yield from tensors_in(world.read_on_main(read)).items()
