"""A first layer that whitens the images' patches. It is fitted once, and never trained."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

_MOST_IMAGES, _MOST_VALUES = 256, 1 << 25
_MOST_PATCHES_ALONG_A_SIDE = 128
_MOST_PATCHES_OF_AN_IMAGE = 1024
# Added to each variance, as a share of a pixel's, so that components which are only noise are not blown up.
_REGULARISATION = 5e-4


def images_to_fit(shape: Sequence[int]) -> int:
    return min(_MOST_IMAGES, max(8, _MOST_VALUES // math.prod(shape)))


def whitening(channels: int, patch: int, stride: int, components: int, images: Tensor | None) -> nn.Conv2d:
    """Returns the patches' main components at unit variance, each with both signs so that a ReLU loses nothing.

    Without `images`, its weights are to be loaded.
    """
    components = min(components, channels * patch**2)
    layer = nn.Conv2d(channels, 2 * components, patch, stride, (patch - stride) // 2, bias=False)
    layer.requires_grad_(False)
    if images is not None:
        filters = _filters(images, patch)[:components]
        layer.weight.copy_(torch.cat([filters, -filters]).view_as(layer.weight))
    return layer


def _filters(images: Tensor, patch: int) -> Tensor:
    each = (_second_moments(image, patch) for image in images.detach().cpu())
    moments = sum(each, next(each)) / len(images)
    variances, vectors = torch.linalg.eigh(moments)
    # An eigenvector's sign differs between builds of LAPACK. The ramp breaks the ties of symmetric ones.
    vectors = vectors * torch.where(torch.arange(1.0, len(vectors) + 1).double() ** 2 @ vectors < 0, -1, 1)
    floor = _REGULARISATION * (moments.diagonal().mean() or 1.0)
    return (vectors / (variances + floor).sqrt()).T.flip(0)


def _second_moments(image: Tensor, patch: int) -> Tensor:
    patches = functional.unfold(
        image.float(), patch, stride=math.ceil(max(image.shape[1:]) / _MOST_PATCHES_ALONG_A_SIDE)
    )
    patches = patches[:, :: max(1, patches.shape[1] // _MOST_PATCHES_OF_AN_IMAGE)].double()
    return patches @ patches.T / patches.shape[1]
