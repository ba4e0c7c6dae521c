"""torch.export's format, and int8 by torchao's quantizer for x86."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn

from trainer.export.graph import Graph, Int8, converting
from trainer.inference.runtimes import PT2_METADATA, load_torchao
from trainer.models.units import Unstandardised
from trainer.quantize import grid
from trainer.quantize.ranges import MOST_WEIGHT_CODE

_MOVES = tuple(f"aten.{name}" for name in ("flatten", "view", "reshape", "dropout", "transpose", "contiguous"))


def write(graph: Graph, path: Path, int8: Int8 | None) -> None:
    with converting("pt2"):
        model = _quantized(graph, int8) if int8 else graph.model
        program = _export(
            Unstandardised(model, graph.target.mean, graph.target.std) if graph.target.mean else model, graph
        )
        save_program(program, path, graph.metadata)


def save_program(program: torch.export.ExportedProgram, path: Path, metadata: dict[str, str]) -> None:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it has this machine's paths
    program.example_inputs = None
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files={PT2_METADATA: json.dumps(metadata)})


def _export(module: nn.Module, graph: Graph) -> torch.export.ExportedProgram:
    return torch.export.export(module, graph.example, dynamic_shapes=graph.free_batch)


def _quantized(graph: Graph, int8: Int8) -> nn.Module:
    load_torchao()
    from torchao.quantization.pt2e import MovingAverageMinMaxObserver, quantize_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    settings = x86.get_default_x86_inductor_quantization_config()
    observer = MovingAverageMinMaxObserver.with_args(averaging_constant=0.1, eps=1e-8)
    activations = replace(settings.input_activation, observer_or_fake_quant_ctr=observer)
    weights = replace(settings.weight, quant_min=-MOST_WEIGHT_CODE, quant_max=MOST_WEIGHT_CODE)  # as in training
    settings = replace(settings, input_activation=activations, output_activation=activations, weight=weights)
    prepared = quantize_pt2e.prepare_pt2e(
        _export(graph.model, graph).module(), x86.X86InductorQuantizer().set_global(settings)
    )
    with torch.no_grad():
        for batch in int8.batches():
            prepared(batch.contiguous())
    if int8.learnt:
        _impose(prepared, graph, int8.learnt)
    converted = quantize_pt2e.convert_pt2e(prepared)
    used = {node.target for node in converted.graph.nodes if node.op == "get_attr"}
    for name in converted.state_dict().keys() - used:  # the float weights
        owner, _, attribute = name.rpartition(".")
        delattr(converted.get_submodule(owner), attribute)
    return converted


def _impose(prepared: fx.GraphModule, graph: Graph, learnt: tuple[torch.Tensor, torch.Tensor]) -> None:
    """The observed tensors are exported as outputs, which is how their nodes' names are found."""
    copies: Any = _export(graph.exposing(learnt), graph).module().graph.output_node().args[0]
    nodes = {node.name: node for node in prepared.graph.nodes}
    # A pooling layer's input and output share one observer, which must span both.
    spans: dict[Any, list[float]] = defaultdict(list)
    for copy, scale, zero_point in zip(copies[1:], *grid(*learnt), strict=True):
        observed = copy.args[0]
        while observed.name not in nodes and observed.all_input_nodes:  # BatchNorm, which is folded by now
            observed = observed.all_input_nodes[0]
        node = nodes[observed.name] if observed.all_input_nodes else prepared.graph.find_nodes(op="placeholder")[0]
        for observer in _observers_of(node, prepared):
            spans[observer] += [float(-zero_point * scale), float((255 - zero_point) * scale)]
    for observer, ends in spans.items():
        observer.min_val.fill_(min(ends))
        observer.max_val.fill_(max(ends))


def _observers_of(node: fx.Node, prepared: fx.GraphModule) -> Iterator[Any]:
    """Returns the observers that see its values, however those are arranged by then."""
    for user in node.users:
        module = prepared.get_submodule(str(user.target)) if user.op == "call_module" else None
        if hasattr(module, "min_val"):
            yield module
        if hasattr(module, "min_val") or str(user.target).startswith(_MOVES):
            yield from _observers_of(user, prepared)
