"""Wide 3x3 convolutions as matrix products, with a quarter of the multiplications (Winograd; Lavin and Gray, 2016).

Each tile of 6x6 inputs and each kernel is mapped to 36 values. One product for each of the 36 sums over the channels,
and a last map gives the tile's 4x4 outputs. The result rounds about twice as much as PyTorch's own.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_plain_conv2d = functional.conv2d
_OUT, _IN = 4, 6  # the sides of a tile
_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # of the interpolation. Whole numbers would round several times more
# Beyond these, the maps cost more than the products save: see benchmarks/convolutions.py.
_LEAST_CHANNELS, _LEAST_TILES, _LEAST_WORK, _MOST_PADDING = 64, 64, 1 << 21, 1.35
_VALUES_IN_A_CACHE = 1 << 18  # of one thread


def can_lower() -> bool:
    """The gain has been measured only with AVX2 and MKL."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2" and torch.backends.mkl.is_available()


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """Stands in for `torch.nn.functional.conv2d`. It goes by the shapes alone, so that a run repeats."""
    is_plain = groups == 1 and all(one in (1, (1, 1), [1, 1]) for one in (stride, padding, dilation))
    if is_plain and weight.shape[2:] == (3, 3) and min(weight.shape[:2]) >= _LEAST_CHANNELS and _suits(input, weight):
        output = Lowered.apply(input, weight)
        return output if bias is None else output.add_(bias[:, None, None])
    return _plain_conv2d(input, weight, bias, stride, padding, dilation, groups)


def _suits(x: Tensor, weight: Tensor) -> bool:
    if type(x) is not Tensor or x.ndim != 4 or x.shape[1] != weight.shape[1]:
        return False
    is_traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    is_fp32 = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    rows, columns = _tiles_of(x)
    least = max(_LEAST_TILES, _LEAST_WORK / weight.shape[:2].numel())
    fills = len(x) * rows * columns >= least and rows * columns * _OUT**2 <= _MOST_PADDING * x[0, 0].numel()
    return fills and is_fp32 and not is_traced and x.is_contiguous(memory_format=torch.channels_last)


class _Maps(NamedTuple):
    inputs: Tensor
    kernels: Tensor
    outputs: Tensor


@cache
def _maps() -> _Maps:
    def powers(count: int) -> np.ndarray:  # at the points, and at infinity
        return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])

    along_one_axis = np.linalg.inv(powers(_IN)).T, powers(3), powers(_OUT).T
    return _Maps(*(torch.from_numpy(np.kron(one, one)).float() for one in along_one_axis))


class Lowered(torch.autograd.Function):
    """Keeps no more for the backward pass than PyTorch's own does."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        kernels = _mapped_kernels(weight)
        output = torch.empty(len(x), len(weight), *x.shape[2:], dtype=x.dtype, memory_format=torch.channels_last)
        for own, place in zip(*_in_parts(x, output), strict=True):
            tiles = _mapped(_maps().outputs, _products(_mapped_inputs(own), kernels.mT))
            tiles = tiles.view(len(own), *_tiles_of(own), _OUT, _OUT, -1).transpose(2, 3)
            place.copy_(_as_images(tiles)[:, :, : x.shape[2], : x.shape[3]])
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted, maps = context.saved_tensors, context.needs_input_grad, _maps()
        if torch.is_grad_enabled():  # the gradient will be differentiated, as for a penalty
            plain = None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [*wanted, False]
            return torch.ops.aten.convolution_backward(gradient, x, weight, *plain)[:2]
        of_x, of_kernels = torch.empty_like(x), None
        kernels = _mapped_kernels(weight) if wanted[0] else None
        for own, arriving, place in zip(*_in_parts(x, gradient, of_x), strict=True):
            of_products = _mapped(maps.outputs.T, _cut(arriving, _OUT))
            if kernels is not None:
                _add_up(_mapped(maps.inputs.T, _products(of_products, kernels)), place)
            if wanted[1]:
                part = _products(of_products.permute(2, 1, 0), _mapped_inputs(own).transpose(0, 1))
                of_kernels = part if of_kernels is None else of_kernels.add_(part)
        of_weight = None
        if of_kernels is not None:
            of_weight = torch.empty_like(weight).copy_(_mapped(maps.kernels.T, of_kernels).mT.unflatten(2, (3, 3)))
        return of_x if wanted[0] else None, of_weight


def _tiles_of(images: Tensor) -> tuple[int, int]:
    return -(-images.shape[2] // _OUT), -(-images.shape[3] // _OUT)


def _in_parts(*batches: Tensor) -> list[tuple[Tensor, ...]]:
    """A part stays in the cache, unless the kernels, which each part reads again, are the larger."""
    kernels = _IN**2 * batches[0].shape[1] * batches[1].shape[1]
    values = max(_VALUES_IN_A_CACHE * torch.get_num_threads(), 2 * kernels)
    size = max(1, values * _OUT**2 // _IN**2 // max(one[0].numel() for one in batches))
    return [one.split(size) for one in batches]


def _cut(images: Tensor, side: int) -> Tensor:
    """Returns tiles x positions x channels. Tiles of inputs overlap, and reach a pixel beyond the image."""
    edge, (height, width) = (side - _OUT) // 2, images.shape[2:]
    padding = 0, 0, edge, edge + -width % _OUT, edge, edge + -height % _OUT
    pixels = images.permute(0, 2, 3, 1)
    pixels = functional.pad(pixels, padding) if any(padding) else pixels
    return pixels.unfold(1, side, _OUT).unfold(2, side, _OUT).movedim(3, 5).reshape(-1, side**2, images.shape[1])


def _as_images(tiles: Tensor) -> Tensor:
    """Takes images x rows of tiles x their rows x columns of tiles x their columns x channels."""
    return tiles.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


def _add_up(tiles: Tensor, images: Tensor) -> None:
    """Lays overlapping tiles of inputs back onto their images."""
    rows, columns = _tiles_of(images)
    tiles, over = tiles.view(len(images), rows, columns, _IN, _IN, -1).transpose(2, 3), _IN - _OUT
    sums = tiles.new_zeros(len(images), rows + 1, _OUT, columns + 1, _OUT, images.shape[1])
    sums[:, :-1, :, :-1] = tiles[:, :, :_OUT, :, :_OUT]
    sums[:, 1:, :over, :-1] += tiles[:, :, _OUT:, :, :_OUT]
    sums[:, :-1, :, 1:, :over] += tiles[:, :, :_OUT, :, _OUT:]
    sums[:, 1:, :over, 1:, :over] += tiles[:, :, _OUT:, :, _OUT:]
    images.copy_(_as_images(sums)[:, :, 1 : images.shape[2] + 1, 1 : images.shape[3] + 1])


def _mapped(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Many small products stay in the cache, where one long one would not."""
    return torch.bmm(matrix.expand(len(tiles), -1, -1), tiles)


def _mapped_inputs(images: Tensor) -> Tensor:
    return _mapped(_maps().inputs, _cut(images, _IN))


def _mapped_kernels(weight: Tensor) -> Tensor:
    """Returns positions x output channels x input channels."""
    return _mapped(_maps().kernels, weight.flatten(2).mT.contiguous()).transpose(0, 1)


def _products(tiles: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies each position's values, in all tiles, by that position's matrix."""
    return torch.bmm(tiles.transpose(0, 1), matrices).transpose(0, 1)
