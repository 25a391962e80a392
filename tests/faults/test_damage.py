"""Whichever file of a run is lost or cut short, a reader gets the right numbers or an error."""

from contextlib import suppress

import numpy as np
import pytest
import xarray as xr

import specdyn
from tests.helpers import drift, small_model, state_of


def everything(path):
    run = specdyn.open_run(path)
    weights = [state_of(run.load_weights(small_model(), step)) for step in run.checkpoint_steps]
    numbers = np.concatenate([tensor.ravel() for state in weights for tensor in state.values()])
    return [run.metrics, *map(run.read, run.layers), xr.DataArray(numbers)]


@pytest.mark.parametrize("kept", [None, 0, 0.5], ids=["deleted", "emptied", "halved"])
def test_each_file_in_turn(model, tmp_path, kept):
    with specdyn.Recorder(model, tmp_path, checkpoint_every=2) as recorder:
        for step in range(3):
            drift(model)
            recorder.snapshot(step, {"loss": step})
    expected, unnoticed = everything(tmp_path), set()
    for file in [file for file in tmp_path.rglob("*") if file.is_file()]:
        whole = file.read_bytes()
        file.unlink() if kept is None else file.write_bytes(whole[: int(kept * len(whole))])
        with suppress(specdyn.StoreError):
            for found, right in zip(everything(tmp_path), expected, strict=True):
                xr.testing.assert_identical(found, right)
            unnoticed.add(file.name)
        file.write_bytes(whole)
    assert unnoticed == {".zarray", ".zattrs", ".zgroup"} | unnoticed & {".writer.lock"}
