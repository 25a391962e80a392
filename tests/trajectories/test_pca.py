import numpy as np
import pytest
from sklearn.decomposition import PCA

from specdyn import SpecdynError, trajectory_pca


@pytest.mark.parametrize("shape", [(30, 7), (8, 50), (5, 1)])
def test_agrees_with_scikit_learn(shape):
    path = 5 + np.random.default_rng(0).standard_normal(shape).cumsum(axis=0)
    pca = trajectory_pca(path)
    reference = PCA(pca.sizes["component"]).fit(path)
    np.testing.assert_allclose(pca.explained_variance_ratio, reference.explained_variance_ratio_)
    np.testing.assert_allclose(pca.explained_variance, reference.explained_variance_)
    np.testing.assert_allclose(
        pca.coordinates.values @ pca.components.values + pca["mean"].values, path
    )


def test_a_long_walk_has_the_closed_form_shares():
    pca = trajectory_pca(np.random.default_rng(0).standard_normal((20, 20_000)).cumsum(axis=0))
    np.testing.assert_allclose(pca.explained_variance_ratio, pca.random_walk_ratio, rtol=0.05)
    assert pca.random_walk_ratio.sum() == pytest.approx(1)


def test_nan_steps_are_left_out_and_reported(recorded):
    bias = recorded["fc1"].bias
    pca = trajectory_pca(bias.where(bias.step != 30))
    assert pca.attrs == {"layer": "fc1", "left_out": [30]}
    assert pca.equals(trajectory_pca(bias.drop_sel(step=30)))


def test_paths_that_have_no_components():
    still = trajectory_pca(np.full((7, 3), 0.1))
    assert still.explained_variance_ratio.isnull().all() and "move" in still.attrs["reason"]
    with pytest.raises(SpecdynError, match="too few steps"):
        trajectory_pca(np.eye(2))
    with pytest.raises(SpecdynError, match="without a bias"):
        trajectory_pca(np.full((7, 3), np.nan))
