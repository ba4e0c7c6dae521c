"""What earlier releases promised. The files in tests/stored were written by them, and are never made again."""

import numpy as np
import pytest

import trainer
from support.runs import ROOT

STORED = ROOT / "tests/stored"


@pytest.mark.parametrize("name", ["export-v1.onnx", "export-v1.pt2"])
def test_a_stored_version_1_export_predicts_what_it_did(name):
    [found] = trainer.load(STORED / name).predict(np.arange(64, dtype=np.uint8).reshape(8, 8) * 4, top_k=2)
    assert found.top == [("6", pytest.approx(0.185497, abs=1e-5)), ("0", pytest.approx(0.171956, abs=1e-5))]


@pytest.mark.parametrize("name", ["export-v2.onnx", "export-v2.pt2", "run-v2-unbroken.safetensors"])
def test_a_stored_version_2_export_or_weights_file_predicts_what_it_did(name):
    [found] = trainer.load(STORED / name).predict(np.arange(64, dtype=np.uint8).reshape(8, 8) * 4, top_k=2)
    assert found.top == [("1", pytest.approx(0.127302, abs=1e-5)), ("9", pytest.approx(0.121278, abs=1e-5))]
