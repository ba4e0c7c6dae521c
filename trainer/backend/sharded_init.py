"""Building a model that will be sharded, without a whole copy in each process."""

import io
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from trainer.distributed.nodes import run_long_on_main
from trainer.distributed.world import World
from trainer.models.placeholders import pickle_with_placeholders
from trainer.utils import first_line, log
from trainer.utils.pickling import Pickler

T = TypeVar("T")
# Below this, a copy costs little, and the model's code may as well run everywhere.
_LEAST_BYTES = 32 << 20


def is_large(model: nn.Module, least_bytes: int = _LEAST_BYTES) -> bool:
    return sum(parameter.nbytes for parameter in model.parameters()) >= least_bytes


def built_on_main(world: World, build: Callable[[], tuple[nn.Module, T]]) -> tuple[nn.Module, T]:
    """The first process builds the model. The others get it with placeholders, with what else `build` gives."""
    built, skeleton = run_long_on_main(world, build), None
    if built and is_large(built[0]):
        try:
            skeleton = pickle_with_placeholders(built)
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            log.warning(f"Each process builds the whole model, because it cannot be pickled: {first_line(error)}.")
    skeleton = world.broadcast(skeleton)
    return built or (pickle.loads(skeleton) if skeleton else build())


def on_main_for_all(world: World, model: nn.Module, work: Callable[[], T]) -> T:
    """The first process does work that needs the weights. In each process's result, the modules are its own."""
    result, modules, stream = run_long_on_main(world, work), list(model.modules()), io.BytesIO()
    numbers = {id(module): number for number, module in enumerate(modules)}

    class Writer(Pickler):
        def persistent_id(self, one: Any) -> int | None:
            return numbers.get(id(one))

    class Reader(pickle.Unpickler):
        def persistent_load(self, number: int) -> nn.Module:
            return modules[number]

    Writer(stream).dump(result)
    return Reader(io.BytesIO(world.broadcast(stream.getvalue()))).load()
