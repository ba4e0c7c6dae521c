"""A NAS-Bench-101 cell: a small directed graph with an operation on each vertex."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any, Self

OPERATIONS = ("conv3x3-bn-relu", "conv1x1-bn-relu", "maxpool3x3")
_MOST_VERTICES, _MOST_EDGES = 7, 9


@dataclass(frozen=True)
class Cell:
    """Every vertex lies on a path from the input, which is first, to the output, which is last."""

    ops: tuple[str, ...]
    edges: frozenset[tuple[int, int]]

    @classmethod
    def of(cls, matrix: Sequence[Sequence[Any]], ops: Sequence[str]) -> Self:
        """Raises ValueError. A row may also be text, such as "0111100"."""
        size = len(ops)
        if size < 2 or ops[0] != "input" or ops[-1] != "output" or not set(ops[1:-1]) <= set(OPERATIONS):
            raise ValueError(f"ops must be input, then any of {', '.join(OPERATIONS)}, then output")
        rows = [[str(value) for value in row] if isinstance(row, Sequence) else [] for row in matrix]
        if len(rows) != size or any(len(row) != size or not set(row) <= {"0", "1"} for row in rows):
            raise ValueError(f"matrix must be {size} lists of {size} values, each 0 or 1: a row and a column an op")
        edges = {(start, end) for start, row in enumerate(rows) for end, value in enumerate(row) if value == "1"}
        if any(start >= end for start, end in edges):
            raise ValueError("an edge must lead to a later vertex, so only values above the diagonal may be 1")

        reached, reaching = {0}, {size - 1}
        for start, end in sorted(edges):
            reached |= {end} if start in reached else set()
        for start, end in sorted(edges, reverse=True):
            reaching |= {start} if end in reaching else set()
        if not (kept := sorted(reached & reaching)):
            raise ValueError("the cell is disconnected: no path leads from its input to its output")
        pruned = frozenset((kept.index(start), kept.index(end)) for start, end in edges if {start, end} <= set(kept))
        if len(kept) > _MOST_VERTICES or len(pruned) > _MOST_EDGES:
            raise ValueError(
                f"a cell has at most {_MOST_VERTICES} vertices and {_MOST_EDGES} edges, "
                f"and this one has {len(kept)} and {len(pruned)}"
            )
        return cls(tuple(ops[vertex] for vertex in kept), pruned)

    @property
    def matrix(self) -> list[list[int]]:
        vertices = range(len(self.ops))
        return [[int((start, end) in self.edges) for end in vertices] for start in vertices]

    def feeders(self, vertex: int) -> list[int]:
        """Returns the interior vertices with an edge to this one."""
        return [start for start in range(1, vertex) if (start, vertex) in self.edges]

    def channels(self, total: int) -> dict[int, int]:
        """Returns the channels of each vertex but the input, where the output has `total`."""
        output = len(self.ops) - 1
        sharing = self.feeders(output)
        if total < len(sharing):
            raise ValueError(f"{total} channels cannot be split among {len(sharing)} vertices")
        counts = {vertex: total // len(sharing) + (at < total % len(sharing)) for at, vertex in enumerate(sharing)}
        for vertex in reversed(range(1, output)):
            counts.setdefault(vertex, max((counts[end] for end in counts if (vertex, end) in self.edges), default=0))
        return counts | {output: total}

    def renumberings(self) -> set["Cell"]:
        """Returns the same graph with its interior vertices in any order. The table holds one of them."""
        cells, output = set(), len(self.ops) - 1
        for interior in permutations(range(1, output)):
            order = (0, *interior, output)
            edges = frozenset((order.index(start), order.index(end)) for start, end in self.edges)
            cells.add(Cell(tuple(self.ops[vertex] for vertex in order), edges))
        return cells
