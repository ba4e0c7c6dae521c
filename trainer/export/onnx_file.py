"""ONNX by PyTorch's exporter, and int8 by ONNX Runtime's quantizer."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from torch import nn

from trainer.export.graph import INPUT, OUTPUT, Graph, Int8, converting
from trainer.export.idle_taps import cut_idle_taps
from trainer.inference.runtimes import onnx_session
from trainer.quantize import grid

_OPSET = 18
_LAYERS = ["Conv", "Gemm", "MatMul"]
# With these in int8 too, a convolutional net never leaves it. A transformer's sums have outliers, and stay in float.
_BETWEEN_LAYERS = ["Add", "Relu", "Clip", "MaxPool", "AveragePool", "Concat", "Split", "Slice", "Reshape", "Transpose"]


def write(graph: Graph, path: Path, int8: Int8 | None) -> None:
    with converting("ONNX"):
        model = _quantized(graph, int8, path.parent) if int8 else _convert(graph.model, graph, [])
        # A size that the model fixes would otherwise show only when the file is in use.
        if not model.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
            raise ValueError("it fixes the batch size")
        cut_idle_taps(model)  # after rounding, whose scales come from the whole kernel
        if graph.target.mean:
            _in_own_units(model, graph)
        onnx.helper.set_model_props(model, graph.metadata)
        onnx.checker.check_model(model)
        onnx.save(model, path, format="protobuf")


def _in_own_units(model: onnx.ModelProto, graph: Graph) -> None:
    for node in model.graph.node:
        node.output[:] = ["standardised" if name == OUTPUT else name for name in node.output]
    for name, values in (("target_std", graph.target.std), ("target_mean", graph.target.mean)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(values, np.float32), name))
    model.graph.node.append(onnx.helper.make_node("Mul", ["standardised", "target_std"], ["centred"]))
    model.graph.node.append(onnx.helper.make_node("Add", ["centred", "target_mean"], [OUTPUT]))


def convolutions(path: Path) -> tuple[int, int]:
    """Counts the convolutions that ONNX Runtime runs in int8 here, and all of them."""
    with tempfile.TemporaryDirectory() as folder:
        onnx_session(path, copy := Path(folder, "optimized.onnx"))
        kinds = Counter(node.op_type for node in onnx.load(copy, load_external_data=False).graph.node)
    return kinds["QLinearConv"], sum(count for kind, count in kinds.items() if kind.endswith("Conv"))


def _convert(module: nn.Module, graph: Graph, more_outputs: list[str]) -> onnx.ModelProto:
    program = torch.onnx.export(
        module,
        graph.example,
        dynamo=True,
        dynamic_shapes=graph.free_batch,
        input_names=[INPUT],
        output_names=[OUTPUT, *more_outputs],
        opset_version=_OPSET,
        verbose=False,
    )
    assert program
    model = program.model_proto
    # The exporter notes stack traces, with this machine's paths.
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.output, *model.graph.value_info):
        del part.metadata_props[:]
    return model


def _quantized(graph: Graph, int8: Int8, beside: Path) -> onnx.ModelProto:
    model, overrides = _with_learnt_ranges(graph, int8) if int8.learnt else (_convert(graph.model, graph, []), {})
    is_transformer = any(node.op_type == "LayerNormalization" for node in model.graph.node)
    with tempfile.TemporaryDirectory(dir=beside) as folder:
        onnx.save(model, source := Path(folder, "float.onnx"))
        quantization.quantize_static(
            source,
            target := Path(folder, "int8.onnx"),
            _Reader(int8),
            op_types_to_quantize=_LAYERS + ([] if is_transformer else _BETWEEN_LAYERS),
            per_channel=True,
            reduce_range=True,  # weights from -64 to 64, as training simulates them
            # The pair for which x86 and Arm have fast kernels.
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
            extra_options={
                "CalibMovingAverage": True,  # the mean of the batches' extremes, which one outlier cannot stretch
                "OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"],
                "TensorQuantOverrides": overrides,
            },
        )
        return _slimmed(onnx.load(target))


def _with_learnt_ranges(graph: Graph, int8: Int8) -> tuple[onnx.ModelProto, dict[str, Any]]:
    """The observed tensors are exported as outputs, which is how their names in the ONNX graph are found."""
    assert int8.learnt
    names = [f"observed_{index}" for index in range(len(int8.learnt[0]))]
    model = _convert(graph.exposing(int8.learnt), graph, names)
    del model.graph.output[1:]
    copies = {node.output[0]: node for node in model.graph.node if node.op_type == "Identity"}
    overrides = {}
    for name, scale, zero_point in zip(names, *(values.tolist() for values in grid(*int8.learnt)), strict=True):
        if (copy := copies.get(name)) and not any(name in node.input for node in model.graph.node):
            model.graph.node.remove(copy)
            name = copy.input[0]
        overrides[name] = [{"scale": np.array(scale, np.float32), "zero_point": np.array(zero_point, np.uint8)}]
    for node in model.graph.node:  # the quantizer would calibrate a flattened tensor afresh
        if node.op_type in ("Reshape", "Flatten") and node.input[0] in overrides:
            overrides.setdefault(node.output[0], overrides[node.input[0]])
    return model, overrides


def _slimmed(model: onnx.ModelProto) -> onnx.ModelProto:
    """Drops the biases' zero points and the tensors' shapes, which are a tenth of a small net's file."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        zero = constants.get(node.input[2]) if node.op_type == "DequantizeLinear" and len(node.input) == 3 else None
        if zero and zero.data_type == onnx.TensorProto.INT32:  # ONNX defines it as 0 for these
            del node.input[2]
    used = {name for node in model.graph.node for name in node.input}
    for name in constants.keys() - used:
        model.graph.initializer.remove(constants[name])
    del model.graph.value_info[:]
    return model


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, int8: Int8) -> None:
        self._batches = int8.batches()

    def get_next(self) -> dict[str, np.ndarray] | None:
        batch = next(self._batches, None)
        return None if batch is None else {INPUT: batch.contiguous().numpy()}
