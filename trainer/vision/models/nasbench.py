"""The networks of NAS-Bench-101 (Ying et al., 2019)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer.utils.extras import require
from trainer.vision.models.nasbench_cell import Cell

_EXAMPLE = Cell.of(
    ["0111100", "0000001", "0000001", "0000001", "0000010", "0000001", "0000000"],
    ["input", "conv3x3-bn-relu", "conv1x1-bn-relu", "maxpool3x3", "conv3x3-bn-relu", "conv3x3-bn-relu", "output"],
)


def nasbench101(
    num_classes: int,
    in_channels: int,
    cache: Path,
    matrix: Sequence[Sequence[int]] | None = None,
    ops: Sequence[str] | None = None,
    table: str | None = None,
    hash: str | None = None,
    rank: int | None = None,
    stem_channels: int = 128,
    stacks: int = 3,
    cells: int = 3,
) -> nn.Module:
    """With no cell named, it builds the example of google-research/nasbench."""
    if (matrix is None) != (ops is None) or sum(way is not None for way in (matrix, hash, rank)) > 1:
        raise ValueError("name the cell in one way: by matrix and ops, by hash, or by rank")
    cell, entry = _EXAMPLE if matrix is None or ops is None else Cell.of(matrix, ops), None
    if table is not None:
        require("Reading the NAS-Bench-101 table", "google_crc32c")
        from trainer.vision.models.nasbench_table import Table

        entries = Table.read(Path(table).expanduser(), cache)
        row = entries.by_rank(rank) if rank is not None else entries.by_hash(hash) if hash else entries.by_cell(cell)
        cell, entry = cell if hash is None and rank is None else entries.cell(row), entries.result(row)
    elif hash is not None or rank is not None:
        raise ValueError("a hash or a rank needs the official table: set model.args.table to its .tfrecord file")
    return Network(cell, entry, num_classes, in_channels, stem_channels, stacks, cells)


def _convolution(inputs: int, outputs: int, kernel: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _operation(name: str, channels: int) -> nn.Module:
    if name == "maxpool3x3":
        return nn.MaxPool2d(3, stride=1, padding=1)
    return _convolution(channels, channels, 3 if name == "conv3x3-bn-relu" else 1)


class CellModule(nn.Module):
    def __init__(self, cell: Cell, inputs: int, outputs: int) -> None:
        super().__init__()
        self._channels, self._output = cell.channels(outputs), len(cell.ops) - 1
        self._feeders = {vertex: cell.feeders(vertex) for vertex in self._channels}
        self.projections = nn.ModuleDict(
            {str(end): _convolution(inputs, self._channels[end], 1) for start, end in sorted(cell.edges) if start == 0}
        )
        self.operations = nn.ModuleDict(
            {str(vertex): _operation(cell.ops[vertex], self._channels[vertex]) for vertex in range(1, self._output)}
        )

    def forward(self, inputs: Tensor) -> Tensor:
        values: dict[int, Tensor] = {}
        for vertex in range(1, self._output):
            terms = [values[feeder][:, : self._channels[vertex]] for feeder in self._feeders[vertex]]
            values[vertex] = self.operations[str(vertex)](self._sum(terms, vertex, inputs))
        parts = [values[feeder] for feeder in self._feeders[self._output]]
        return self._sum([torch.cat(parts, 1)] if len(parts) > 1 else parts, self._output, inputs)

    def _sum(self, terms: list[Tensor], vertex: int, inputs: Tensor) -> Tensor:
        if str(vertex) in self.projections:
            terms = [*terms, self.projections[str(vertex)](inputs)]
        return sum(terms[1:], terms[0])


class Network(nn.Module):
    def __init__(
        self, cell: Cell, entry: dict[str, Any] | None, classes: int, inputs: int, width: int, stacks: int, cells: int
    ) -> None:
        super().__init__()
        self._cell, self._entry = cell, entry
        layers, channels = [_convolution(inputs, width, 3)], width
        for stack in range(stacks):
            if stack:
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
            for _ in range(cells):
                layers.append(CellModule(cell, channels, width << stack))
                channels = width << stack
        self.features, self.classifier = nn.Sequential(*layers), nn.Linear(channels, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.features(images).mean((2, 3)))

    def summary_fields(self) -> dict[str, Any]:
        cell = {"matrix": self._cell.matrix, "ops": list(self._cell.ops)}
        return {"cell": cell} | ({"table": self._entry} if self._entry else {})
