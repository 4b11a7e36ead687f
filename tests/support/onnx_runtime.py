"""ONNX Runtime with its telemetry off. Importing this skips a test module where the extra is absent."""

import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.importorskip("onnxscript")
onnxruntime = pytest.importorskip("onnxruntime")


def session(graph):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
