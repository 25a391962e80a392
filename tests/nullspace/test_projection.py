import pickle

import numpy as np
import pytest
import torch
from torch import nn

from specdyn import SpecdynError, export_projected, fit_basis, projected, sweep_ranks
from specdyn.nullspace.basis import METHODS
from tests.helpers import DEVICES, assert_same_state, state_of
from tests.networks import Toy, control_flow, convnext, count_calls, in_place, resnet, vit
from tests.nullspace.oracles import hooked, projector, random_batches, run


def mlp():
    return nn.Sequential(nn.Linear(8, 12), nn.ReLU(), nn.Linear(12, 9), nn.ReLU(), nn.Linear(9, 4))


class Recurrent(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.lstm, self.head = nn.LSTM(5, 7, batch_first=batch_first), nn.Linear(7, 4)

    def forward(self, x):
        time = int(self.lstm.batch_first)
        return self.head(self.lstm(x.movedim(1, time))[0].mean(dim=time))


def attention():
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(nn.TransformerEncoder(block, 2), nn.Flatten(), nn.Linear(24, 4))


def vit_block():
    return next(n for n, m in vit().named_modules() if type(m).__name__ == "ViTLayer")


CASES = {
    "mlp": (mlp, (8,), {"1": -1, "3": -1}),
    "resnet": (resnet, (3, 32, 32), {"bn1": 1, "layer1": 1, "layer3.0": 1}),
    "convnext": (convnext, (3, 40, 40), {"stages.0": 1, "stages.1.blocks.0.mlp": -1}),
    "vit": (vit, (3, 32, 32), {vit_block(): -1, "vit.layernorm": -1}),
    "control flow": (lambda: Toy(control_flow), (8,), {"a": -1, "b": -1}),
    "in place": (lambda: Toy(in_place), (8,), {"a": -1, "b": -1}),
    "tuple": (Recurrent, (3, 5), {"lstm": -1}),
    "fused attention": (attention, (3, 8), {"0.layers.0.linear2": -1}),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_sweeps_blocks_and_exports_agree_with_a_plain_hook(case, device):
    make, shape, channels = CASES[case]
    model, train, test = make().to(device), random_batches(shape), random_batches(shape, (6, 3))
    bases = [fit_basis(model, layer, train) for layer in channels]
    sweep = sweep_ranks(model, bases, {"test": test}, [2, 6], [0, 0.3])
    labels, plain = torch.cat([y for _, y in test]), run(model, test)
    for basis in bases:
        for rank, keep in ((2, 0), (6, 0), (2, 0.3), (6, 0.3)):
            change = projector(basis.vectors, basis.mean, rank, channels[basis.layer], keep)
            with hooked(model, basis.layer, change):
                expected = run(model, test)
            cell = sweep.sel(layer=basis.layer, rank=rank, keep=keep)
            assert cell.accuracy.item() == (expected.argmax(dim=1) == labels).double().mean()
            loss = nn.functional.cross_entropy(expected, labels).item()
            assert cell.loss.item() == pytest.approx(loss, rel=1e-5)
        assert (expected - plain).abs().max() > 1e-4
        exported = export_projected(model, basis, rank, keep)
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in exported.modules())
        torch.testing.assert_close(run(exported, test), expected, rtol=1e-4, atol=1e-5)
        with projected(model, basis, rank, keep):
            torch.testing.assert_close(run(model, test), expected, rtol=1e-4, atol=1e-5)
    assert torch.equal(run(model, test), plain)


def test_the_three_dimensional_toy():
    """Trained where the third coordinate is 1, the network fails where it is 10."""
    points = torch.cat([torch.randn(600, 2), torch.ones(600, 1)], dim=1)
    labels, shifted = (points[:, :2].norm(dim=1) > 1.18).long(), points * torch.tensor([1, 1, 10])
    hidden = [part for size in (3, 24, 24) for part in (nn.Linear(size, 24), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(24, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(points), labels).backward()
        optimizer.step()
    basis = fit_basis(model, "input", [(points, labels)])
    sweep = sweep_ranks(model, basis, {"train": [(points, labels)], "far": [(shifted, labels)]})
    assert sweep.baseline_accuracy[0] > 0.95 and sweep.baseline_accuracy[1] < 0.7
    assert (sweep.accuracy.sel(rank=2) == sweep.baseline_accuracy[0]).all()
    torch.testing.assert_close(export_projected(model, basis, 2)(shifted), model(points))
    assert basis.rank_for(0.99) == 2


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_full_rank_and_keeping_everything_change_nothing(method, dtype):
    model, inputs = mlp().to(dtype), torch.randn(5, 8).to(dtype)
    basis, plain = fit_basis(model, "1", random_batches((8,)), method, steps=2), model(inputs)
    for rank, keep in ((12, 0), (1, 1), (1, 0)):
        with projected(model, basis, rank, keep):
            assert torch.equal(model(inputs), plain) == (rank == 12 or keep == 1)


def test_the_input_image_and_time_first_sequences():
    model, loader = resnet(), random_batches((3, 32, 32))
    basis = fit_basis(model, "input", loader)
    change = projector(basis.vectors, basis.mean, 1, 1)
    expected = run(model, [(change(x), y) for x, y in loader])
    with projected(model, basis, 1):
        torch.testing.assert_close(run(model, loader), expected, rtol=1e-4, atol=1e-5)

    first, second, loader = Recurrent(), Recurrent(False), random_batches((9, 5))
    second.load_state_dict(first.state_dict())
    one, other = (export_projected(m, fit_basis(m, "lstm", loader), 2) for m in (first, second))
    torch.testing.assert_close(run(one, loader), run(other, loader))
    with pytest.raises(SpecdynError, match="batch axis is ambiguous"):
        fit_basis(second, "input", loader)


def test_low_rank_truncates_each_reader_along_its_input_channels():
    model, loader = resnet().eval(), random_batches((3, 32, 32))
    basis, state = fit_basis(model, "layer1", loader, "low_rank"), state_of(model)
    assert basis.consumers == ("layer2.0.conv1", "layer2.0.downsample.0")
    exported = export_projected(model, basis, 5)
    for name in basis.consumers:
        old, new = (m.get_submodule(name).weight.detach().movedim(1, -1) for m in (model, exported))
        u, s, vt = np.linalg.svd(old.flatten(0, -2).double().numpy(), full_matrices=False)
        np.testing.assert_allclose(new.flatten(0, -2), u[:, :5] * s[:5] @ vt[:5], atol=1e-6)
    loss = nn.functional.cross_entropy(run(exported, loader), torch.cat([y for _, y in loader]))
    assert sweep_ranks(model, basis, {"a": loader}, 5).loss.item() == pytest.approx(loss.item())
    assert_same_state(model, state)
    assert fit_basis(model, "layer4", loader, "low_rank", consumer="fc").consumers == ("fc",)
    with pytest.raises(SpecdynError, match="64 input channels"):
        fit_basis(model, "layer1", loader, "low_rank", consumer="fc")


def test_an_export_can_be_pickled_exported_and_trained():
    model, inputs = mlp(), torch.randn(5, 8)
    exported = export_projected(model, fit_basis(model, "1", random_batches((8,))), 3)
    for other in (
        pickle.loads(pickle.dumps(exported)),
        torch.export.export(exported, (inputs,)).module(),
    ):
        torch.testing.assert_close(other(inputs), exported(inputs))
    exported(inputs).sum().backward()
    assert exported[0].weight.grad.any() and model[0].weight.grad is None


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda m: torch.compile(m, backend="eager")])
def test_wrapped_models_keep_their_names_and_are_projected(wrap):
    model, loader = mlp(), random_batches((8,))
    run(wrapped := wrap(model), loader)
    basis = fit_basis(wrapped, "1", loader)
    with projected(wrapped, basis, 2):
        logits = run(wrapped, loader)
    torch.testing.assert_close(logits, run(export_projected(model, basis, 2), loader))


def test_a_sweep_reads_the_data_once_and_repeats_no_prefix_for_its_ranks():
    model, loader = resnet(), random_batches((3, 32, 32))
    bases = [
        fit_basis(model, layer, loader, m)
        for layer in ("layer1", "layer4")
        for m in ("pca", "random")
    ]
    calls, done = count_calls(model.layer1[1].conv2), []
    sweep = sweep_ranks(model, bases, {"a": iter(loader)}, [1, 64, 100], progress=done.append)
    assert len(calls) == 2 * len(loader) and sum(done) == pytest.approx(23)
    assert sweep.accuracy.dims == ("method", "layer", "rank", "domain")
    assert sweep.accuracy.isnull().sum() == 2 and sweep.projects.sum() == 8
    assert (sweep.loss.sel(layer="layer1", rank=64) == sweep.baseline_loss).all()


def test_bad_projections():
    model, loader = resnet(), random_batches((3, 32, 32))
    basis, larger = fit_basis(model, "layer1", loader), random_batches((3, 48, 48))
    for attempt, cause in (
        (lambda: export_projected(model, basis, 65), "'layer1': rank must be at most 64"),
        (lambda: export_projected(model, basis, 0), "at least 1"),
        (lambda: export_projected(model, basis, 2, keep=1.5), "keep must"),
        (lambda: export_projected(mlp(), basis, 2), "no layer matches 'layer1'"),
        (lambda: export_projected(model, "basis", 2), "fit_basis"),
        (lambda: run(export_projected(model, basis, 64), larger), "another layer or image size"),
        (lambda: sweep_ranks(model, basis, {"a": larger}), r"\(9, 64, 12, 12\).*\(64, 8, 8\)"),
        (lambda: sweep_ranks(model, basis, {"a": loader}, [65]), "at most 64"),
        (lambda: sweep_ranks(model, [basis, basis], {"a": loader}), "same method and layer"),
        (lambda: sweep_ranks(model, basis, loader), "map names to loaders"),
    ):
        with pytest.raises(SpecdynError, match=cause):
            attempt()
    assert not any(module._forward_hooks for module in model.modules())

    toy, loader = Toy(lambda m, x: m.head(m.a(x))), random_batches((8,))
    basis, toy.run = fit_basis(toy, "a", loader), lambda m, x: m.head(m.a(m.a(x)))
    with pytest.raises(SpecdynError, match="more than once"), projected(toy, basis, 2):
        run(toy, loader)
    with pytest.raises(SpecdynError, match="more than once"):
        sweep_ranks(toy, basis, {"a": loader})
