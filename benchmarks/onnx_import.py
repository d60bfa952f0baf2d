"""Opening an ONNX ResNet-50, beside `onnx.load` with shape inference."""

import logging
import tempfile
from functools import partial
from pathlib import Path

import onnx
import torch

import jitviz as jv
from benchmarks import models
from benchmarks.measure import best_times, report


def load_and_infer(path: Path) -> onnx.ModelProto:
    return onnx.shape_inference.infer_shapes(onnx.load(path))


def main() -> None:
    model, x = models.load("ResNet-50"), models.sample("ResNet-50")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    program = torch.onnx.export(model, (x,), dynamo=True, verbose=False)
    with tempfile.TemporaryDirectory() as folder:
        for layout, external in (("one file", False), ("external data", True)):
            path = Path(folder, f"{layout}.onnx")
            program.save(path, external_data=external)
            runs = {"jitviz": partial(jv.load, path), "onnx": partial(load_and_infer, path)}
            times = best_times(runs)
            what = f"ONNX ResNet-50, {layout}"
            report(f"{what}: jv.load", times["jitviz"] * 1000, unit=" ms")
            ratio = times["jitviz"] / times["onnx"]
            report(f"{what}: over onnx.load with shape inference", ratio, at_most=1.5)
