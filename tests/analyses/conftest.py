from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def scripts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "analyses")


@pytest.fixture
def tiny_cifar(tmp_path):
    rng = np.random.default_rng(0)
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        records = np.column_stack([np.arange(10), rng.integers(0, 256, (10, 3072))])
        records.astype(np.uint8).tofile(tmp_path / f"{name}.bin")
    return tmp_path
