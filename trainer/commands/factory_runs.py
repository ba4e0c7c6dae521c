"""`trainer predict` and `trainer export` for a run on the datasets of a `task.factory`."""

import io
import json
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten_with_path, tree_leaves, tree_unflatten

from trainer.data.datasets import named_sets
from trainer.errors import RunError, UserError
from trainer.export.graph import converting
from trainer.export.pt2_file import save_program
from trainer.inference.factory_run import FactoryRun
from trainer.inference.runtimes import is_export, onnx_session
from trainer.models.calling import described
from trainer.utils import atomic_write, first_line, writing_output
from trainer.utils.extras import require
from trainer.utils.text import decode_text

_METADATA = {"producer": "portable-trainer", "takes_tensors": "true"}
_TOLERANCE = 1e-3  # of the largest output


def predict_rows(run: FactoryRun, files: Sequence[str], batch_size: int) -> None:
    """Prints a line of JSON for each sample of some .jsonl or .npy files."""
    if not files:
        raise UserError("Name a .jsonl file with a sample on each line, or a .npy file with a row for each.")
    model, classes = run.answering(), run.weights.classes
    for name in files:
        samples = _samples_in(Path(name).expanduser())
        if not (batch := list(islice(samples, batch_size))):
            raise UserError(f"{name} holds no samples. Write it again.")
        while batch:
            try:
                with torch.no_grad():
                    outputs = model(run.inputs_of([sample for _, sample in batch]))
            except (RuntimeError, TypeError, ValueError, KeyError, IndexError) as error:
                raise UserError(
                    f"The model fails on samples such as {described(batch[0][1])} in {name}: {first_line(error)}. "
                    "Give them as the run's train_data does."
                ) from None
            for row, (place, _) in enumerate(batch):
                if any(values[row].isnan().any() for values in outputs.values()):
                    raise UserError(f"The model gives NaN for {name}:{place}. Check that sample for missing values.")
                answer: dict[str, Any] = {key: values[row].tolist() for key, values in outputs.items()}
                if classes and "logits" in outputs and outputs["logits"].shape[1:] == (len(classes),):
                    answer = {"label": classes[int(outputs["logits"][row].argmax())]} | answer
                sys.stdout.write(json.dumps({"sample": f"{name}:{place}"} | answer) + "\n")
            batch = list(islice(samples, batch_size))


def _samples_in(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields each sample with its line, or its row counted from 0."""
    place = 0
    try:
        if path.suffix.lower() == ".npy":
            for place, row in enumerate(np.load(path, mmap_mode="r")):
                yield place, torch.tensor(row, dtype=torch.float32 if row.dtype.kind == "f" else None)
            return
        for place, line in enumerate(io.StringIO(decode_text(path.read_bytes()), newline=None), 1):
            if line.strip():
                yield place, row if isinstance(row := json.loads(line), dict) else torch.tensor(row)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"Cannot read {path}{f', line {place}' * bool(place)}: {first_line(error)}. Give a .npy file, or JSON "
            "lines with a dict or a list of numbers for each sample."
        ) from None


class _Flat(nn.Module):
    """Takes the inputs' tensors one by one, as an exported file does."""

    def __init__(self, model: nn.Module, structure: TreeSpec) -> None:
        super().__init__()
        self.model, self._structure = model, structure

    def forward(self, *tensors: Tensor) -> dict[str, Tensor]:
        return self.model(tree_unflatten(list(tensors), self._structure))


def export_rows(run: FactoryRun, kind: str, int8: bool, out: Path) -> dict[str, Any]:
    """Writes the model for batches like the run's own, and holds the file to its outputs on another batch."""
    if int8:
        raise UserError("int8 is calibrated on data.source, and this run has datasets of its own. Remove --int8.")
    data = run.objects.train_data if run.objects.val_data is None else run.objects.val_data
    data = next(iter(named.values())) if (named := named_sets(data)) else data
    samples = [data[at % len(data)] for at in range(5)] if hasattr(data, "__len__") else list(islice(data, 5))
    leaves, structure = tree_flatten_with_path(run.inputs_of(samples[:2]))
    example, other = tuple(leaf for _, leaf in leaves), tree_leaves(run.inputs_of(samples[2:]))
    if len(other) != len(example) or not all(isinstance(leaf, Tensor) for leaf in example):
        raise UserError("An exported file takes a fixed number of tensors, and this run's batches hold something else.")
    names = ["_".join(str(getattr(key, "key", getattr(key, "idx", ""))) for key in path) for path, _ in leaves]
    names = [name if name.isidentifier() else f"input{name}" for name in names]
    model = _Flat(run.answering(), structure).eval()
    with torch.no_grad():
        expected = model(*other)
    with writing_output(out, is_export), atomic_write(out) as draft:
        found = _written(model, example, names, list(expected), kind, draft)(other)
        gaps = [
            float((got.detach().double() - wanted.double()).abs().max())
            for got, wanted in zip(found, expected.values(), strict=True)
        ]
        if not max(gaps) <= _TOLERANCE * max(1, *(float(one.double().abs().max()) for one in expected.values())):
            raise RunError(
                f"The exported model's outputs differ from the trained one's by {max(gaps):.3g}, so no file is "
                "written. In eval mode, its forward pass must draw no random numbers, and keep no state."
            )
    return {
        "file": str(out),
        "format": kind,
        "inputs": names,
        "outputs": list(expected),
        "largest_difference": max(gaps),
    }


def _written(
    model: nn.Module, example: tuple[Any, ...], names: list[str], outputs: list[str], kind: str, path: Path
) -> Any:
    """Returns a function that runs the file. Every size that the model does not fix is left free."""
    if kind == "onnx":
        require("Exporting to ONNX", "onnx", "onnxscript", "onnxruntime")
    free = (tuple(dict.fromkeys(range(one.ndim), torch.export.Dim.AUTO) for one in example),)
    with converting("ONNX" if kind == "onnx" else kind):
        program = torch.export.export(model, example, dynamic_shapes=free)
        if kind == "onnx":
            converted = torch.onnx.export(program, input_names=names, output_names=outputs, dynamo=True)
            assert converted
            converted.model.metadata_props.update(_METADATA)
            for node in converted.model.graph.all_nodes():
                node.metadata_props.clear()  # they have this machine's paths
            path.write_bytes(converted.model_proto.SerializeToString())
            session = onnx_session(path)
            return lambda tensors: map(
                torch.from_numpy, session.run(None, {n: one.numpy() for n, one in zip(names, tensors, strict=True)})
            )
        save_program(program, path, _METADATA)
        with path.open("rb") as file:
            loaded = torch.export.load(file).module()
        return lambda tensors: loaded(*tensors).values()
