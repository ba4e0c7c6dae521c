"""Cutting from a convolution's kernel the rows and columns that only ever meet padding.

On small images, deep layers see maps of one or two pixels, and most of a 3x3 kernel multiplies zeros. The file's
input size is fixed, so leaving those taps out changes no score.
"""

from collections import Counter
from collections.abc import Iterator

import onnx
from onnx import helper, numpy_helper


def cut_idle_taps(model: onnx.ModelProto) -> None:
    graph = model.graph
    inferred = onnx.shape_inference.infer_shapes(model).graph
    sizes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim[2:]]
        for value in (*inferred.input, *inferred.value_info, *inferred.output)
    }
    constants = {tensor.name: tensor for tensor in graph.initializer}
    codes = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    uses, changed = Counter(_names_read(graph)), set[str]()
    for node in graph.node:
        if node.op_type != "Conv":
            continue
        names = node.input[1], codes.get(node.input[1], node.input[1])
        maps = sizes.get(node.input[0], []), sizes.get(node.output[0], [])
        is_known = all(size and all(size) for size in maps)
        is_own = names[1] in constants and all(uses[name] == 1 for name in names)
        if is_known and is_own and _cut(node, constants[names[1]], *maps):
            changed.update(names)
    for stale in [value for value in graph.value_info if value.name in changed]:
        graph.value_info.remove(stale)


def _names_read(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (value.name for value in graph.output)
    for node in graph.node:
        yield from node.input
        for attribute in node.attribute:
            yield from _names_read(attribute.g)


def _cut(node: onnx.NodeProto, weight: onnx.TensorProto, inputs: list[int], outputs: list[int]) -> bool:
    settings, axes = {item.name: helper.get_attribute_value(item) for item in node.attribute}, len(inputs)
    pads, kept = settings.get("pads", [0] * 2 * axes), []
    for axis, taps in enumerate(weight.dims[2:]):
        stride, gap = (settings.get(key, [1] * axes)[axis] for key in ("strides", "dilations"))
        # Padding that even the last window starts in, and padding that even the first one reaches into.
        before = pads[axis] - (outputs[axis] - 1) * stride
        after = (taps - 1) * gap - pads[axis] - inputs[axis] + 1
        first = min(max(before, 0) // gap, taps - 1)
        last = min(max(min(after, pads[axes + axis]), 0) // gap, taps - 1 - first)
        pads[axis] -= first * gap
        pads[axes + axis] -= last * gap
        kept.append(slice(first, taps - last))
    values = numpy_helper.to_array(weight)
    if (smaller := values[slice(None), slice(None), *kept]).shape == values.shape:
        return False
    weight.CopyFrom(numpy_helper.from_array(smaller, weight.name))
    del node.attribute[:]
    settings |= {"pads": pads, "kernel_shape": list(smaller.shape[2:])}
    node.attribute.extend(helper.make_attribute(key, value) for key, value in settings.items())
    return True
