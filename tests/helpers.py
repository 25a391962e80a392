"""Small models and independent oracles that several test files share."""

import struct
import time
from collections import OrderedDict

import numpy as np
import pytest
import torch
import xarray as xr
from PIL import Image
from torch import nn

import specdyn

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]


def small_model():
    return nn.Sequential(OrderedDict(fc1=nn.Linear(12, 8), act=nn.Tanh(), fc2=nn.Linear(8, 3)))


@torch.no_grad()
def drift(model, size=0.02):
    for parameter in model.parameters():
        parameter.add_(size * torch.randn_like(parameter))


def as_float64(tensor):
    return tensor.detach().cpu().double().numpy()


def assert_is_svd(matrix, values, inputs, outputs, tolerance=1e-6):
    """Against float64 SVD. Vectors are checked by residual, which holds for repeated values too."""
    matrix = as_float64(matrix)
    scale = np.abs(matrix).max() or 1.0
    matrix, values = matrix / scale, np.asarray(values) / scale
    inputs, outputs = np.asarray(inputs, float), np.asarray(outputs, float)
    expected = np.linalg.svd(matrix, compute_uv=False)
    top, bound = values[: len(inputs), None], tolerance * expected[0]
    np.testing.assert_allclose(values, expected[: len(values)], rtol=0, atol=bound)
    assert np.linalg.norm(inputs @ matrix.T - top * outputs, axis=1).max() <= 5 * bound
    assert np.linalg.norm(outputs @ matrix - top * inputs, axis=1).max() <= 5 * bound
    for vectors in (inputs, outputs):
        np.testing.assert_allclose(vectors @ vectors.T, np.eye(len(vectors)), atol=5 * tolerance)


def assert_same_state(one, other):
    one, other = (
        state if isinstance(state, dict) else state.state_dict() for state in (one, other)
    )
    assert one.keys() == other.keys()
    assert all(torch.equal(one[key], other[key]) for key in one)


def assert_same_store(one, other, tolerance=0):
    assert (one.steps, sorted(one.layers)) == (other.steps, sorted(other.layers))
    for name in one.layers:
        assert one.describe(name) == other.describe(name)
        xr.testing.assert_allclose(one[name], other[name], rtol=0, atol=tolerance)


def record_states(model, states, path, **options):
    """The plain loop's run of these weights by step."""
    with specdyn.Recorder(model, path, **options) as recorder:
        for step, state in states.items():
            model.load_state_dict(state)
            recorder.snapshot(step)
    return specdyn.open_run(path)


def write_images(root, classes, each=2, size=(4, 4)):
    """Class folders of random images."""
    rng = np.random.default_rng(0)
    for name in classes:
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(each):
            pixels = rng.integers(0, 256, (*size, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(root / name / f"{number}.png")
    return root


def write_mnist(root, count):
    """Random images in MNIST's files, labelled 0, 1, ..., 9, 0, ..."""
    (raw := root / "MNIST" / "raw").mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (count, 28, 28), dtype=np.uint8)
    for name, part in (("train", slice(-3)), ("t10k", slice(-3, None))):
        digits = (np.arange(count) % 10).astype(np.uint8)[part]
        header = struct.pack(">4i", 2051, len(digits), 28, 28)
        (raw / f"{name}-images-idx3-ubyte").write_bytes(header + pixels[part].tobytes())
        header = struct.pack(">2i", 2049, len(digits))
        (raw / f"{name}-labels-idx1-ubyte").write_bytes(header + digits.tobytes())
    return pixels


def image_model(outputs=3):
    """For 4×4 images."""
    parts = OrderedDict(flat=nn.Flatten(), fc1=nn.Linear(48, 12), act=nn.Tanh())
    return nn.Sequential(OrderedDict(parts, fc2=nn.Linear(12, outputs)))


def state_of(model):
    return {key: tensor.clone() for key, tensor in model.state_dict().items()}


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.is_alive() and time.monotonic() < deadline
        time.sleep(0.001)


def files_of(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
