import numpy as np
import pytest
from torch import nn

import specdyn
from tests.helpers import drift


def test_tables_agree_with_the_single_layer_functions(recorded):
    options = {"mode": 1, "side": "output", "start": 20}
    row = specdyn.sphere_table(recorded, "*1", 1, "small", walks=50, **options).sel(layer="fc1")
    path = recorded.trajectory("fc1", **options)
    baseline = specdyn.random_walk_baseline(path, 1, "small", walks=50)
    assert (row.score, row.p_value, row.steps) == (baseline.observed, baseline.p_value, 18)

    shares = specdyn.trajectory_pca(recorded["fc2"].bias).explained_variance_ratio
    assert specdyn.bias_table(recorded)["first"].sel(layer="fc2") == shares[0]

    norm = specdyn.layer_table(recorded, step=30).spectral_norm.sel(layer="fc2")
    assert norm == recorded["fc2"].singular_values.sel(step=30).max()


def test_a_layer_that_allows_no_fit_gets_a_reason_and_the_rest_go_on(tmp_path):
    model = nn.Sequential(nn.Linear(2, 9), nn.Linear(9, 9, bias=False), nn.Linear(9, 9))
    with specdyn.Recorder(model, tmp_path) as recorder:
        for step in range(8):
            drift(model[:2])
            recorder.snapshot(step)
    run = specdyn.open_run(tmp_path)
    table = specdyn.sphere_table(run, walks=20)
    narrow, fine, frozen = table.reason.values
    assert "at least 3 entries" in narrow and not fine and "does not move" in frozen
    assert np.isnan(table.score).values.tolist() == [True, False, True]
    assert specdyn.bias_table(run).layer.values.tolist() == ["0", "2"]
    with pytest.raises(specdyn.SpecdynError, match="has no bias"):
        specdyn.bias_table(run, "1")
    with pytest.raises(specdyn.SpecdynError, match="too few steps"):
        specdyn.sphere_table(run, stop=2)
