"""The checkpoints of one run in its store. Only the first process reads or removes them."""

import hashlib
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import PurePosixPath

from trainer.checkpoint.format import Best, DamagedError, Manifest, TensorFile
from trainer.checkpoint.ownership import CHECKPOINTS, MANIFEST
from trainer.errors import RunError
from trainer.storage import Store
from trainer.utils import log

_OWN_FILE = re.compile(
    r"\.?((model|optimizer|groups|objects|ema|(ema-)?processes)-\d{5}\.safetensors|checkpoint\.json|probe-[0-9a-f]{32})(\.draft)?"
)


def folder_of(step: int) -> str:
    return f"{CHECKPOINTS}/step-{step:08}"


def path_of(folder: str, file: TensorFile) -> str:
    """`folder` is the checkpoint's own."""
    return str(PurePosixPath(folder).with_name(file.folder) / file.name) if file.folder else f"{folder}/{file.name}"


def read_checked(store: Store, folder: str, file: TensorFile) -> bytes:
    name = path_of(folder, file)
    content = store.read(name)
    if content is None:
        raise DamagedError(f"{store.locate(name)} is missing")
    if len(content) != file.bytes:
        raise DamagedError(f"{store.locate(name)} has {len(content)} bytes, not {file.bytes}")
    if hashlib.sha256(content).hexdigest() != file.sha256:
        raise DamagedError(f"{store.locate(name)} does not match its checksum")
    return content


class CheckpointStore:
    def __init__(self, store: Store) -> None:
        self.store = store

    def steps(self) -> list[int]:
        """Returns the step of every checkpoint folder, complete or not, oldest first."""
        names = (re.fullmatch(r"step-(\d{8,})", name) for name in self.store.entries(CHECKPOINTS))
        return sorted(int(match[1]) for match in names if match)

    def is_complete(self, step: int) -> bool:
        return MANIFEST in self.store.entries(folder_of(step))

    def complete_steps(self) -> list[int]:
        return list(filter(self.is_complete, self.steps()))

    def bests(self, steps: Iterable[int]) -> dict[tuple[str, str], Best]:
        """Returns the latest of these checkpoints that was the best, for each metric and mode that was watched."""
        found = {}
        for step in sorted(steps):
            with suppress(DamagedError):
                if (best := Manifest.read(self.store, f"{folder_of(step)}/{MANIFEST}").best) and best.step == step:
                    found[best.metric, str(best.mode)] = best
        return found

    def newest_whole(self) -> Manifest | None:
        """Checks every byte. None if no checkpoint was ever completed."""
        damaged = []
        for step in reversed(self.steps()):
            folder = folder_of(step)
            try:
                if not self.is_complete(step):
                    log.info(f"{self.store.locate(folder)} was never completed, and is passed over.")
                    continue
                manifest = Manifest.read(self.store, f"{folder}/{MANIFEST}")
                if manifest.progress.step != step:
                    raise DamagedError(f"{self.store.locate(folder)} holds step {manifest.progress.step}")
                for file in manifest.files:
                    read_checked(self.store, folder, file)
            except DamagedError as error:
                damaged.append(str(error))
                continue
            for fault in damaged:
                log.warning(f"A checkpoint is damaged: {fault}. Using the one of step {step}.")
            return manifest
        if damaged:
            raise RunError(
                f"Every checkpoint is damaged: {'; '.join(damaged)}. "
                f"Restore one from a backup, or remove {self.store.locate(CHECKPOINTS)} to start again."
            )
        return None

    def remove(self, step: int) -> None:
        self._empty(folder_of(step))

    def _empty(self, folder: str) -> None:
        # The manifest goes first, so that a kill leaves an incomplete checkpoint and not a damaged one.
        for name in sorted(filter(_OWN_FILE.fullmatch, self.store.entries(folder)), key=MANIFEST.__ne__):
            self.store.remove(f"{folder}/{name}")
        self.store.remove(folder)

    def prune(self, newest: int, kept: Collection[int]) -> None:
        """A damaged checkpoint of a later step stays until the run has passed it."""
        for step in self.steps():
            if step not in kept and (step < newest or not self.is_complete(step)):
                self.remove(step)
        self.prune_frozen()

    def prune_frozen(self) -> None:
        if folders := {name for name in self.store.entries(CHECKPOINTS) if re.fullmatch(r"frozen-\d{8,}", name)}:
            with suppress(DamagedError):  # it may need any of them
                manifests = [Manifest.read(self.store, f"{folder_of(s)}/{MANIFEST}") for s in self.complete_steps()]
                for name in folders - {file.folder for manifest in manifests for file in manifest.files}:
                    self._empty(f"{CHECKPOINTS}/{name}")
