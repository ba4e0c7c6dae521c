"""A model as a graph of its layers, and the places in it where int8 inference rounds."""

import operator
from typing import Any

import torch
from torch import fx, nn
from torch.fx.passes.shape_prop import ShapeProp, TensorMetadata
from torch.nn import functional

from trainer.errors import UserError
from trainer.models.calling import TrainingModes
from trainer.utils import first_line

LAYERS = (nn.Conv2d, nn.Linear)
_JOINS = (operator.add, operator.iadd, torch.add, "add", "add_", torch.cat)
# What a runtime folds into the layer or the sum before it.
_FOLDED = (
    *(nn.modules.batchnorm._BatchNorm, nn.Identity, nn.ReLU, nn.ReLU6),
    *(functional.relu, functional.relu6, torch.relu, "relu", "relu_"),
)
# These only pick or move values, which so stay on their grid.
_MOVES = (
    *(nn.MaxPool2d, nn.Flatten, nn.Identity, nn.Dropout, functional.max_pool2d, functional.dropout, operator.getitem),
    *(torch.flatten, torch.transpose, "flatten", "transpose", "permute", "view", "reshape", "contiguous", "chunk"),
)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """A module with no layer inside stays whole, so it may draw random numbers and look at its mode."""
        has_layers = any(isinstance(inner, LAYERS) for inner in module.modules())
        return isinstance(module, LAYERS) or not has_layers or super().is_leaf_module(module, name)


def trace(model: nn.Module, inputs: Any, training: bool) -> tuple[fx.Graph, list[fx.Node]]:
    """Returns the graph in one mode, and its nodes whose results are rounded, in order."""
    modes = TrainingModes(model)
    try:
        graph = _Tracer().trace(model.train(training))
        if not training:
            with torch.no_grad():
                ShapeProp(fx.GraphModule(model, graph)).propagate(inputs)
    except Exception as error:  # the model's own code meets stand-ins for tensors, and fails in its own ways
        raise UserError(
            f"Quantized training needs a model that torch.fx can trace, and this one fails: {first_line(error)}. "
            "Train it in float: `trainer export --int8` calibrates any model that exports."
        ) from None
    finally:
        modes.restore()
    return graph, [] if training else _rounded(model, graph)


def _rounded(model: nn.Module, graph: fx.Graph) -> list[fx.Node]:
    def is_one_of(node: fx.Node, kinds: tuple[Any, ...]) -> bool:
        if node.op == "call_module":
            return isinstance(model.get_submodule(str(node.target)), tuple(k for k in kinds if isinstance(k, type)))
        return node.op in ("call_function", "call_method") and node.target in kinds

    def origin(node: fx.Node) -> fx.Node:
        while is_one_of(node, _MOVES) and node not in ends:
            node = node.all_input_nodes[0]
        return node

    ends: set[fx.Node] = set()
    operations = [node for node in graph.nodes if is_one_of(node, LAYERS + _JOINS) and _is_activation(node)]
    for node in operations:
        while len(node.users) == 1 and is_one_of(user := next(iter(node.users)), _FOLDED):
            node = user
        ends.add(node)
    inputs = {origin(given) for node in operations for given in node.all_input_nodes if _is_activation(given)}
    # The scores stay in float: rounded, the best two would often tie.
    scores = {origin(node) for node in graph.output_node().all_input_nodes}
    return [node for node in graph.nodes if node in (ends | inputs) - scores and node.op != "get_attr"]


def _is_activation(node: fx.Node) -> bool:
    described = node.meta.get("tensor_meta")
    return isinstance(described, TensorMetadata) and described.dtype.is_floating_point
