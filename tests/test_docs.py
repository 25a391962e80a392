"""The examples in the README and docs run as written, and the docs keep up with the code."""

import ast
import re
import shlex
from pathlib import Path

import pytest
import torch
import typer.main
from typer.testing import CliRunner

import specdyn
from specdyn.cli.app import app
from tests.helpers import drift, write_images
from tests.networks import resnet

ROOT = Path(__file__).parents[1]
# The first records the run that the others read.
DOCS = sorted((ROOT / "docs").glob("*.md"), key=lambda page: (page.stem != "recording", page))
PAGES = [ROOT / "README.md", *DOCS]


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.fixture
def names(model, tmp_path, monkeypatch):
    """What the examples take as given, and the files that they name."""

    def train_step(_):
        drift(model, 0.002)
        return torch.rand(())

    monkeypatch.chdir(tmp_path)
    write_images(tmp_path / "data" / "imagenet" / "val", ["n01440764", "n01443537"])
    (tmp_path / "outputs").mkdir()
    torch.save(model.state_dict(), tmp_path / "outputs" / "step-1.pt")
    names = {"model": model, "resnet": resnet(), "batches": range(800), "train_step": train_step}
    for data in ("train", "test", "cartoon", "sketch"):
        names[f"{data}_loader"] = [(torch.randn(40, 12), torch.randint(3, (40,)))]
    for data in ("photos", "cartoons", "sketches"):
        names[data] = [(torch.randn(8, 3, 32, 32), torch.randint(4, (8,)))]
    return names


@pytest.mark.parametrize("pages", [PAGES[:1], DOCS], ids=["readme", "docs"])
def test_examples(pages, names):
    for page in pages:
        for language, example in re.findall(r"```(\w*)\n(.*?)```", text_of(page), re.DOTALL):
            if language == "python":
                exec(example, names)
                continue
            for line in example.splitlines():
                program, *arguments = shlex.split(line, comments=True)
                result = CliRunner().invoke(app, arguments, catch_exceptions=False)
                assert (program, result.exit_code) == ("specdyn", 0)
    assert specdyn.open_run("runs/a").steps == list(range(0, 801, 100))
    assert list(Path().glob("sphere.*")) and Path("report.html").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_the_commands_that_take_hours(page):
    """`tests/analyses` runs those scripts at a small size."""
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text := text_of(page)):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    for line in re.findall(r"^    ((?:python|specdyn) .*)", text.replace("\\\n", ""), re.MULTILINE):
        program, first, *rest = shlex.split(line, comments=True)
        if program == "specdyn":
            typer.main.get_command(app).commands[first].make_context(first, rest)
        else:
            source = text_of(ROOT / first) + text_of(ROOT / "analyses/protocol/context.py")
            assert all(f'"{word}"' in source for word in rest if word.startswith("--"))


def test_every_public_name_is_listed_and_timed():
    commands = set(typer.main.get_command(app).commands)
    listed = re.findall(r"`(?:specdyn )?(\w+)", text_of(ROOT / "docs" / "api.md"))
    assert {*specdyn.__all__, *commands} <= set(listed)

    nodes = ast.walk(ast.parse(text_of(ROOT / "benchmarks" / "everything" / "cases.py")))
    texts = (node.value for node in nodes if isinstance(node, ast.Constant))
    timed = set(re.findall(r"\w+", " ".join(map(str, texts))))
    records = {"Classifier", "Spectrum", "plots", "priors"}
    working = {name for name in specdyn.__all__ if not name.endswith(("Error", "Warning"))}
    assert {*working, *specdyn.plots.__all__, *commands} - records <= timed
