import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

import specdyn
from specdyn import plots


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture
def weight():
    return torch.randn(80, 200) + 0.4 * torch.outer(torch.randn(80), torch.randn(200))


def test_density_and_law_both_hold_all_the_mass(weight, ax):
    spectrum = specdyn.spectrum(weight)
    law, spikes = plots.plot_density(spectrum, ax=ax).lines
    heights, edges, _ = ax.patches[0].get_data()
    assert heights @ np.diff(edges) == pytest.approx(1)
    assert np.trapezoid(law.get_ydata(), law.get_xdata()) == pytest.approx(1, abs=0.01)
    assert spikes.get_xdata() == spectrum.singular_values[:1]


def test_the_tails_line_has_the_slope_of_its_fit(weight, ax):
    alpha = specdyn.spectral_metrics(torch.nn.ParameterList([weight])).alpha.item()
    across, up = np.log(plots.plot_tail(specdyn.spectrum(weight), ax=ax).lines[-1].get_data())
    assert np.diff(up) / np.diff(across) == pytest.approx(1 - alpha)


def test_maps_show_their_data_and_keep_names_as_text(recorded, ax, tmp_path):
    metrics = specdyn.spectral_metrics(recorded).assign_coords(layer=["$\\frac$", "a\nb"])
    plots.save(plots.plot_metric_map(metrics, "gap", ax), tmp_path / "map.png")
    np.testing.assert_array_equal(ax.images[0].get_array(), metrics.gap)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$\\frac$", "a\\nb"]
    path = recorded.trajectory("fc1")
    image = plots.plot_overlap(path, Figure().subplots()).images[0].get_array()
    np.testing.assert_allclose(np.diagonal(image, 1), path.overlap[1:])


def test_an_animation_ends_at_the_last_step_on_fixed_axes(recorded, tmp_path):
    file = plots.save(animation := plots.animate_spectrum(recorded["fc1"], 3), tmp_path / "moving")
    assert file.suffix == ".gif" and Image.open(file).n_frames == 3
    assert list(animation.new_frame_seq()) == [0, 100, 190]
    with pytest.raises(specdyn.SpecdynError, match="GIF"):
        plots.save(animation, tmp_path / "moving.pdf")


def test_what_is_undefined_is_refused_with_its_reason(recorded):
    with pytest.raises(specdyn.UndefinedFitError, match="needs 10"):
        plots.plot_tail(recorded["fc2"])
    with pytest.raises(specdyn.UndefinedFitError, match="too few"):
        plots.animate_spectrum(recorded["fc2"])
