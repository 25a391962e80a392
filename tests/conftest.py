import matplotlib
import pytest
import torch

import specdyn
from tests.helpers import drift, small_model

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def model():
    return small_model()


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """A finished run of 20 snapshots, for tests that only read."""
    torch.manual_seed(1)
    model, path = small_model(), tmp_path_factory.mktemp("recorded") / "run"
    with specdyn.Recorder(model, path) as recorder:
        for step in range(0, 200, 10):
            drift(model)
            recorder.snapshot(step, {"loss": 1 / (step + 1)})
    return specdyn.open_run(path)
