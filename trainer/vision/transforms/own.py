"""The user's own transform of one training image, seeded for each sample."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.config import Config
from trainer.data.generators import find_generators, report_unseeded, seed_generators
from trainer.errors import UserError
from trainer.models.calling import described
from trainer.models.factory import made_by
from trainer.utils import first_line
from trainer.utils.seeding import Stream, derive, globals_restored, seed_globals


class OwnTransform:
    def __init__(self, factory: str, seed: int) -> None:
        self._factory, self._seed = factory, seed
        self._transform: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_transform": None}  # a lambda would not reach a spawned worker

    def __call__(self, image: np.ndarray, epoch: int, key: int) -> np.ndarray:
        """It seeds the global generators, and so runs in one thread, within `globals_restored`."""
        if self._transform is None:
            seed_globals(derive(self._seed, Stream.TRANSFORM))
            self._transform = made_by(self._factory, "augment.transform")
            self._generators = find_generators(self._transform)
        seed_globals(seed := derive(self._seed, Stream.TRANSFORM, epoch, key))
        seed_generators(self._generators, seed)
        given = torch.from_numpy(image.transpose(2, 0, 1).copy())
        try:
            result = self._transform(given)
        except Exception as error:
            raise UserError(
                f"augment.transform fails on {described(given)}: {first_line(error)}. It gets one image as a tensor "
                "of channels x height x width, as torchvision's transforms take it."
            ) from error
        if not (
            isinstance(result, Tensor) and result.ndim == 3 and (result.dtype, len(result)) == (given.dtype, len(given))
        ):
            raise UserError(
                f"augment.transform gives {described(result)} for {described(given)}. Keep the {given.dtype} and the "
                "channels: the trainer resizes and normalises afterwards."
            )
        return np.ascontiguousarray(result.detach().numpy().transpose(1, 2, 0))

    def check(self, image: np.ndarray, config: Config) -> None:
        with globals_restored():
            if not all(np.array_equal(self(image, 0, key), self(image, 0, key)) for key in range(8)):
                report_unseeded("augment.transform", config)
