"""Making a model round as int8 inference will, while its modules and the names of its weights stay as they are."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx, nn
from torch.nn import functional

from trainer.config.schema import QuantizeConfig
from trainer.errors import UserError
from trainer.quantize.ranges import RANGES, Ranges, rounded_weight
from trainer.quantize.tracing import LAYERS, trace


class _Rounding(nn.Module):
    weight: Any
    rounds: Callable[[], bool]

    def _weight(self) -> Tensor:
        return rounded_weight(self.weight) if self.rounds() else self.weight


class Int8Conv2d(_Rounding, nn.Conv2d):
    def forward(self, images: Tensor) -> Tensor:
        return self._conv_forward(images, self._weight(), self.bias)


class Int8Linear(_Rounding, nn.Linear):
    def forward(self, features: Tensor) -> Tensor:
        return functional.linear(features, self._weight(), self.bias)


class _Forward:
    """Takes the place of the model's method. A graph has the mode that it was traced in, so there are two."""

    def __init__(self, model: nn.Module, by_mode: dict[bool, Callable[..., Any]]) -> None:
        self._model, self._by_mode = model, by_mode

    def __call__(self, images: Tensor) -> Any:
        return self._by_mode[self._model.training](self._model, images)

    def rounds(self) -> bool:
        return getattr(self._model, RANGES).rounds


def simulate_int8(model: nn.Module, inputs: Any, config: QuantizeConfig) -> nn.Module:
    """Transforms the model so that it rounds as int8 does. `inputs` is a sample batch."""
    if not isinstance(inputs, Tensor):
        raise UserError("Quantization needs a model that takes one tensor. Set quantize.mode=float.")
    if hasattr(model, RANGES):  # a model that an earlier `fit` has been through
        if getattr(model, RANGES).config != config:
            raise UserError("The model is already quantized, with other settings. Pass a float model.")
        return model
    inputs = inputs.to(next(model.parameters(), inputs).device)
    (evaluating, rounded), (training, _) = (trace(model, inputs, mode) for mode in (False, True))
    if not rounded:
        raise UserError("The model has no Conv2d or Linear layer to quantize. Set quantize.mode=float.")
    in_training = _counterparts(rounded, training)
    calibrates = config.mode == "calibration"
    if calibrates:  # BatchNorm keeps its statistics, and dropout is off
        model.eval().training = True
    model.add_module(RANGES, Ranges(len(rounded), config).to(inputs.device))
    at_rest = _observing(model, evaluating, rounded)
    forward = _Forward(
        model, {False: at_rest, True: at_rest if calibrates else _observing(model, training, in_training)}
    )
    vars(model)["forward"] = forward
    for layer in model.modules():
        # A subclass has a forward pass of its own. Its activations are rounded all the same.
        if type(layer) in LAYERS:
            layer.__class__ = Int8Conv2d if isinstance(layer, nn.Conv2d) else Int8Linear
            vars(layer)["rounds"] = forward.rounds
    return model


def exposing_observed(model: nn.Module, inputs: Tensor) -> nn.Module:
    """Returns a float model that gives its scores, and then a copy of each activation that has a range."""
    graph, rounded = trace(model, inputs, training=False)
    copies = []
    for node in rounded:
        with graph.inserting_after(node):  # before any change in place
            copies.append(graph.call_method("clone", (node,)))
    graph.output_node().args = ((graph.output_node().args[0], *copies),)
    return fx.GraphModule(model, graph).eval()


def _counterparts(nodes: Sequence[fx.Node], graph: fx.Graph) -> list[fx.Node]:
    named = {node.name: node for node in graph.nodes}
    if lacking := [node.name for node in nodes if node.name not in named or named[node.name].target != node.target]:
        raise UserError(
            f"The model skips {lacking[0]} in training, so its range cannot be learnt. Train it in float: "
            "`trainer export --int8` calibrates any model that exports."
        )
    return [named[node.name] for node in nodes]


def _observing(model: nn.Module, graph: fx.Graph, nodes: Sequence[fx.Node]) -> Callable[..., Any]:
    graph.owning_module = None  # a copy from before the model had its ranges
    for index, node in enumerate(nodes):
        users = list(node.users)
        with graph.inserting_after(node):
            observed = graph.call_module(RANGES, (node, index))
        for user in users:
            user.replace_input_with(node, observed)
    # The generated function finds the layers by their paths, so it serves the model itself.
    return type(fx.GraphModule(model, graph)).forward
