"""A modality for rows of numbers in a CSV file. It is made from the seams alone, and imports nothing of `vision`."""

from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from trainer.data.formats.table import read_table
from trainer.data.formats.table_columns import free_columns, label_columns, labels_in
from trainer.data.loader import Batch, to_device
from trainer.data.module import DataModule
from trainer.data.reading import Formats
from trainer.data.records import ArrayRecords
from trainer.data.splits.module import module_of_splits
from trainer.modality import Modality

NAME = "support.numbers:Numbers"


class NumberFormats(Formats):
    noun = "rows"

    def open_path(self, path, reading):
        return {"train": partial(self._read, path, reading)}

    def _read(self, path, reading):
        table = read_table(path, reading, is_an_id=str.isdigit)
        [at] = label_columns(table, reading)
        labels = labels_in([table.column(at)], [table.header[at]], [(table, line) for line, _ in table.rows], reading)
        columns = [table.column(number) for number in free_columns(table, reading) if number != at]
        return ArrayRecords(np.array(columns, np.float32).T, labels, str(path))


@dataclass
class Centring:
    mean: list

    @property
    def shape(self):
        return (len(self.mean),)

    def model_dump(self):
        return asdict(self)

    def loader(self, records, workers, device):
        return RowLoader(records, self, device)

    def batch(self, prepared, device):
        return (torch.stack(list(prepared)) - torch.tensor(self.mean)).to(device)


class RowLoader:
    def __init__(self, records, centring, device):
        self.records, self.centring, self.device, self.unreadable = records, centring, device, {}

    def __len__(self):
        return len(self.records)

    def fingerprint(self):
        return self.records.fingerprint

    def batches(self, requests, prefetch=True):
        for request in requests:
            rows, labels = self.records.block(request.indices), self.records.labels[request.indices]
            inputs = self.centring.batch(torch.from_numpy(rows), self.device)
            yield Batch(inputs, to_device(torch.from_numpy(labels), self.device))


class Numbers(Modality):
    noun = "rows"

    def formats(self, config, purpose, recorded=None):
        return NumberFormats()

    def data_module(self, config, splits, world, model):
        centring = Centring(splits.train.block(np.arange(len(splits.train))).mean(0).tolist())
        loaders = {split: centring.loader(records, 0, world.device) for split, records in splits.sources.items()}
        own = {"description": f"{len(splits.train)} rows", "preprocessing": centring.model_dump()}
        return module_of_splits(DataModule, config, splits, loaders, **own)

    def build_model(self, config, num_classes, input_shape, cache, sample=None):
        return nn.Sequential(nn.Linear(input_shape[0], 16), nn.ReLU(), nn.Linear(16, num_classes))

    def preprocessor(self, recorded, origin):
        return Centring(**recorded)

    def find_inputs(self, given):
        return ((str(row), str(row).split(",")) for row in ([given] if isinstance(given, str) else given))

    def prepared(self, sample, preprocessors):
        return [torch.tensor(list(map(float, sample)))] * len(preprocessors)
