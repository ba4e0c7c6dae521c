"""The DARTS supernet (Liu et al., 2019). Its architecture weights train jointly with the others."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_EDGES_KEPT_FOR_A_NODE = 2


def _norm(channels: int) -> nn.Module:
    # With a scale of its own, an operation could undo its architecture weight.
    return nn.BatchNorm2d(channels, affine=False)


def _pointwise(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.ReLU(), nn.Conv2d(inputs, outputs, 1, bias=False), _norm(outputs))


def _depthwise(channels: int, kernel: int, stride: int, dilation: int = 1) -> list[nn.Module]:
    spatial = nn.Conv2d(channels, channels, kernel, stride, dilation * (kernel // 2), dilation, channels, bias=False)
    return [nn.ReLU(), spatial, nn.Conv2d(channels, channels, 1, bias=False), _norm(channels)]


class Halve(nn.Module):
    """Two strided 1x1 convolutions, a pixel apart, so that less of the input is skipped."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.even = nn.Conv2d(inputs, outputs // 2, 1, stride=2, bias=False)
        self.odd = nn.Conv2d(inputs, outputs - outputs // 2, 1, stride=2, bias=False)
        self.norm = _norm(outputs)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.relu()
        shifted = nn.functional.pad(inputs, (-1, 1, -1, 1))
        return self.norm(torch.cat([self.even(inputs), self.odd(shifted)], 1))


class Nothing(nn.Module):
    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.zeros_like(inputs[:, :, :: self.stride, :: self.stride])


# Each takes the channels and the stride.
PRIMITIVES: dict[str, Callable[[int, int], list[nn.Module]]] = {
    "max_pool_3x3": lambda c, stride: [nn.MaxPool2d(3, stride, 1), _norm(c)],
    "avg_pool_3x3": lambda c, stride: [nn.AvgPool2d(3, stride, 1, count_include_pad=False), _norm(c)],
    "skip_connect": lambda c, stride: [] if stride == 1 else [Halve(c, c)],
    "sep_conv_3x3": lambda c, stride: _depthwise(c, 3, stride) + _depthwise(c, 3, 1),
    "sep_conv_5x5": lambda c, stride: _depthwise(c, 5, stride) + _depthwise(c, 5, 1),
    "dil_conv_3x3": lambda c, stride: _depthwise(c, 3, stride, dilation=2),
    "dil_conv_5x5": lambda c, stride: _depthwise(c, 5, stride, dilation=2),
    "none": lambda c, stride: [Nothing(stride)],
}


class Primitive(nn.Sequential):
    def __init__(self, name: str, channels: int, stride: int) -> None:
        super().__init__(*PRIMITIVES[name](channels, stride))
        self.profile_name = name


class MixedOp(nn.Module):
    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.primitives = nn.ModuleDict({name: Primitive(name, channels, stride) for name in PRIMITIVES})

    def forward(self, inputs: Tensor, shares: Tensor) -> Tensor:
        first, *others = (share * op(inputs) for share, op in zip(shares, self.primitives.values(), strict=True))
        return sum(others, first)


class SearchCell(nn.Module):
    """Each node sums a mixed op of the two cells before, and of each earlier node."""

    def __init__(
        self, inputs: tuple[int, int], channels: int, nodes: int, reduces: bool, after_reduction: bool
    ) -> None:
        super().__init__()
        self.kind, self._nodes = "reduce" if reduces else "normal", nodes
        self.older = (Halve if after_reduction else _pointwise)(inputs[0], channels)
        self.newer = _pointwise(inputs[1], channels)
        sources = (source for node in range(nodes) for source in range(node + 2))
        self.edges = nn.ModuleList(MixedOp(channels, 2 if reduces and source < 2 else 1) for source in sources)

    def forward(self, older: Tensor, newer: Tensor, shares: Tensor) -> Tensor:
        states, edges = [self.older(older), self.newer(newer)], zip(self.edges, shares, strict=True)
        for _ in range(self._nodes):
            first, *others = (edge(state, share) for state, (edge, share) in zip(states, edges, strict=False))
            states.append(sum(others, first))
        return torch.cat(states[2:], 1)


class Architecture(nn.Module):
    """A row of weights for each edge. It is a module because ZeRO-3 gathers weights as their module is called."""

    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(1e-3 * torch.randn(nodes * (nodes + 3) // 2, len(PRIMITIVES)))

    def forward(self) -> Tensor:
        return self.weight.softmax(1)

    def derived(self) -> list[list[dict[str, Any]]]:
        """Keeps each node's two strongest edges, each with its strongest primitive other than none."""
        names = [name for name in PRIMITIVES if name != "none"]
        strengths, choices = self.forward().detach()[:, : len(names)].max(1)
        nodes: list[list[dict[str, Any]]] = []
        first = 0
        while first < len(choices):
            sources = strengths[first : first + len(nodes) + 2].argsort(descending=True, stable=True)
            kept = sorted(sources[:_EDGES_KEPT_FOR_A_NODE].tolist())
            nodes.append([{"from": source, "op": names[choices[first + source]]} for source in kept])
            first += len(sources)
        return nodes


class Supernet(nn.Module):
    def __init__(self, num_classes: int, in_channels: int, channels: int = 16, cells: int = 8, nodes: int = 4) -> None:
        super().__init__()
        if min(channels // 2, cells, nodes) < 1:
            raise ValueError("it needs at least 2 channels, 1 cell and 1 node")
        self.stem = nn.Sequential(
            nn.Conv2d(in_channels, 3 * channels, 3, padding=1, bias=False), nn.BatchNorm2d(3 * channels)
        )
        reductions = {cells // 3, 2 * cells // 3} if cells >= 3 else set()
        self.cells, inputs = nn.ModuleList(), (3 * channels, 3 * channels)
        for number in range(cells):
            channels *= 2 if number in reductions else 1
            self.cells.append(SearchCell(inputs, channels, nodes, number in reductions, number - 1 in reductions))
            inputs = inputs[1], nodes * channels
        kinds = dict.fromkeys(str(cell.kind) for cell in self.cells)
        self.architecture = nn.ModuleDict({kind: Architecture(nodes) for kind in kinds})
        self.classifier = nn.Linear(inputs[1], num_classes)

    def forward(self, images: Tensor) -> Tensor:
        shares = {kind: weights() for kind, weights in self.architecture.items()}
        older = newer = self.stem(images)
        for cell in self.cells:
            older, newer = newer, cell(older, newer, shares[str(cell.kind)])
        return self.classifier(newer.mean((2, 3)))

    def architecture_parameters(self) -> Iterator[nn.Parameter]:
        return self.architecture.parameters()

    def summary_fields(self) -> dict[str, Any]:
        return {"cell": {kind: Architecture.derived(weights) for kind, weights in self.architecture.items()}}  # type: ignore[arg-type]
