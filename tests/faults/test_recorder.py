"""A real writer process, read while it runs and killed at random moments."""

import random
import time

import numpy as np
import pytest
import torch
from torch import nn

from specdyn import Recorder, StoreError, open_run
from tests.helpers import wait_for

KILLS = 24


def model_at(step):
    """Everything stored of this model is a multiple of step + 1, so a mixed-up row shows."""
    model = nn.Sequential(nn.Linear(20_000, 2), nn.Linear(2, 3))
    for layer in model:
        nn.init.eye_(layer.weight).data[0].mul_(2)
        layer.weight.data.mul_(step + 1)
        nn.init.constant_(layer.bias, step + 1)
    return model


def write_until_killed(path, started, returned):
    model = model_at(0)
    started.value = True
    with Recorder(model, path, checkpoint_every=3, resume=True) as recorder:
        first = len(open_run(path).steps)
        for step in range(first, first + 2000):
            model.load_state_dict(model_at(step).state_dict())
            recorder.snapshot(step, {"double": 2 * step})
            returned.value = step + 1


def assert_whole(run):
    scale = np.arange(1, len(run.steps) + 1)
    assert run.steps == list(scale - 1) and run.checkpoint_steps == run.steps[::3]
    for name in run.layers:
        layer = run[name]
        np.testing.assert_allclose(layer.singular_values, np.outer(scale, [2, 1]))
        np.testing.assert_allclose(layer.frobenius_norm, 5**0.5 * scale)
        assert (scale == layer.bias.T).all()
        for vectors in (layer.input_vectors.values, layer.output_vectors.values):
            assert np.abs(vectors - np.eye(*vectors.shape[1:])).max(initial=0) < 1e-6
    if run.steps:
        assert (run.metrics.double == 2 * run.metrics.step).all()
        last = run.checkpoint_steps[-1]
        assert torch.equal(run.load_weights(model_at(0), last)[0].weight, model_at(last)[0].weight)


@pytest.fixture
def start_writer(processes):
    def start(path):
        started, returned = processes.RawValue("b"), processes.RawValue("q")
        writer = processes.Process(target=write_until_killed, args=(path, started, returned))
        writer.start()
        wait_for(lambda: started.value, writer)
        return writer, returned

    return start


def test_every_returned_snapshot_survives_a_kill_and_no_partial_one_shows(tmp_path, start_writer):
    rng, stored = random.Random(0), 0
    for kill in range(KILLS):
        writer, returned = start_writer(tmp_path)
        if kill % 4:  # otherwise it may die while creating or resuming the store
            wait_for(lambda returned=returned: returned.value, writer)
        time.sleep(rng.uniform(0, 0.03))
        writer.kill()
        writer.join()
        assert writer.exitcode == -9
        if not stored and not returned.value and not (tmp_path / ".zmetadata").exists():
            continue
        run, promised = open_run(tmp_path), max(stored, returned.value)
        assert_whole(run)
        stored = len(run.steps)
        assert stored in (promised, promised + 1)  # one may have committed but not yet returned
    assert stored >= KILLS // 2


def test_a_live_run_can_be_read_but_not_written_by_another_process(tmp_path, start_writer):
    writer, returned = start_writer(tmp_path)
    for _ in range(5):
        seen = returned.value
        wait_for(lambda seen=seen: returned.value > seen, writer)
        run = open_run(tmp_path)
        assert len(run.steps) > seen
        assert_whole(run)
    with pytest.raises(StoreError, match="another recorder"):
        Recorder(model_at(0), tmp_path, resume=True)
