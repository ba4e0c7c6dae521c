"""Parameters that the forward pass does not use, where the state is sharded."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.backend.gradients import leaves_of
from trainer.backend.varying import ADVICE
from trainer.backend.zero.partitions import Partition
from trainer.distributed.world import World
from trainer.errors import UserError
from trainer.utils import some_of


class UnusedParameters:
    """Keeps them unchanged, as a plain optimizer does. ZeRO gives them a gradient of zero, and so decays them."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        optimizer: torch.optim.Optimizer,
        partitions: Mapping[str, Partition],
    ) -> None:
        trainable = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        self.names = set(trainable)
        self._partitions = partitions
        self._kept: list[tuple[Tensor, Tensor]] = []
        self._watchers = [p.register_post_accumulate_grad_hook(partial(self._seen, n)) for n, p in trainable.items()]
        optimizer.register_step_pre_hook(self._keep)
        optimizer.register_step_post_hook(self._put_back)

    def _seen(self, name: str, _parameter: Tensor) -> None:
        self.names.discard(name)

    def stop_watching(self) -> None:
        while self._watchers:
            self._watchers.pop().remove()

    def _keep(self, optimizer: torch.optim.Optimizer, *_call: Any) -> None:
        stepped = {flat for group in optimizer.param_groups for flat in group["params"]}
        parts = (self._partitions[name] for name in self.names if name in self._partitions)
        self._kept = [(view := part.view(part.flat), view.clone()) for part in parts if part.flat in stepped]

    def _put_back(self, *_call: Any) -> None:
        while self._kept:
            view, values = self._kept.pop()
            view.copy_(values)


class SameParametersCheck:
    """ZeRO and FSDP pack the gradients that there are, so processes that used different ones would mix them up.

    Walking the graph holds the device up, so that is done only for a graph of a new size, which might leave the
    collectives unmatched. Hooks check every other pass as it runs.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], world: World, backend: str) -> None:
        self._names: dict[Tensor, str] = {}
        self._world, self._backend = world, backend
        self._expected: dict[str, set[str]] = {}
        self._hooks = ExitStack()
        self._seen: set[str] = set()
        self._sizes: set[tuple[str, int]] = set()
        self._nodes = 0
        self.learn(parameters)

    def learn(self, parameters: Mapping[str, nn.Parameter]) -> None:
        for name, parameter in parameters.items():
            if parameter not in self._names and parameter.requires_grad:
                self._names[parameter] = name
                hook = parameter.register_post_accumulate_grad_hook(lambda used: self._seen.add(self._names[used]))
                self._hooks.enter_context(hook)

    @property
    def used(self) -> set[str]:
        return self._seen

    def close(self) -> None:
        self._hooks.close()

    @contextmanager
    def checking(self, loss: Tensor, phase: str) -> Iterator[None]:
        """Spans a backward pass."""
        if (size := (phase, torch.autograd._get_sequence_nr() - self._nodes)) not in self._sizes:
            self._sizes.add(size)
            self._compare(f"{phase} graph", {self._names[leaf] for leaf in leaves_of(loss) if leaf in self._names})
        self._seen = set()
        yield
        self._compare(f"{phase} hooks", self._seen)  # they also see through reentrant checkpointing
        self._nodes = torch.autograd._get_sequence_nr()

    def _compare(self, source: str, used: set[str]) -> None:
        if source not in self._expected:
            self._expected[source] = set().union(*self._world.all_gather(used))
        if varying := used ^ self._expected[source]:
            raise UserError(
                f"The model uses {some_of(sorted(varying))} for some micro-batches only, "
                f"and {self._backend} needs the same parameters for each. {ADVICE}"
            )
