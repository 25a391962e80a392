"""The Python examples in the README and docs run as written."""

import re
from pathlib import Path

import pytest
import torch

import specdyn
from tests.helpers import drift

ROOT = Path(__file__).parents[1]
PAGES = (
    "recording",
    "trajectories",
    "spectra",
    "report",
    "scaling",
    "trainers",
    "store-format",
    "james-stein",
    "nullspace",
)


@pytest.mark.parametrize(
    "pages",
    [["README.md"], [f"docs/{page}.md" for page in PAGES]],
    ids=["readme", "docs"],
)
def test_examples(pages, model, tmp_path, monkeypatch):
    def train_step(_):
        drift(model, 0.002)
        return torch.rand(())

    monkeypatch.chdir(tmp_path)
    names = {"model": model, "batches": range(800), "train_step": train_step}
    for data in ("train", "test", "cartoon", "sketch"):
        names[f"{data}_loader"] = [(torch.randn(40, 12), torch.randint(3, (40,)))]
    for page in pages:
        text = (ROOT / page).read_text(encoding="utf-8")
        examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
        assert examples
        for example in examples:
            exec(example, names)
    assert specdyn.open_run("runs/a").steps == list(range(0, 801, 100))
    assert list(tmp_path.glob("sphere.*"))
