"""Lists of labels and classes, and priors, as spreadsheets, pandas and editors save them."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import specdyn
from specdyn import SpecdynError
from tests.helpers import image_model, write_images

CLASSES = ["zèbre", "sea lion", "cat"]
IMAGES = {"a, b.png": "cat", "déjà vu.png": "zèbre", "x.png": "sea lion", "y.png": "cat"}
TABLE = pd.DataFrame(IMAGES.items(), columns=["file", "label"])


def as_macos_names(name):
    return unicodedata.normalize("NFD", name)


def labels(root, **options):
    return specdyn.load_images(root, image_model(), **options).dataset.labels.tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"index": False, "header": False},
        {"index": False, "encoding": "utf-8-sig", "lineterminator": "\r\n"},
        {"index": False, "sep": ";", "lineterminator": "\r"},
        {"index": False, "sep": "\t", "lineterminator": " \n\n"},
        {"quoting": 1},
        {"index": False, "columns": ["label", "file"]},
    ],
)
def test_label_lists(tmp_path, options):
    for name in IMAGES:
        Image.new("RGB", (4, 4)).save(tmp_path / as_macos_names(name))
    TABLE.to_csv(tmp_path / "labels.csv", **options)
    assert labels(tmp_path, labels=tmp_path / "labels.csv", classes=CLASSES) == [2, 0, 1, 2]


@pytest.mark.parametrize(
    "text",
    [
        "zèbre\nsea lion\ncat",
        "\ufeffZèbre\r\nSea_Lion \r\ncat\r\n\r\n",
        '"zèbre"\n"sea lion"\n"cat"\n',
    ],
)
def test_class_lists(tmp_path, text):
    root = write_images(tmp_path / "images", map(as_macos_names, CLASSES), each=1)
    (tmp_path / "classes.txt").write_bytes(text.encode())
    assert labels(root, classes=tmp_path / "classes.txt") == [2, 1, 0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("zèbre\nsea lion\ncat".encode("cp1252"), "as UTF-8 text"),
        ("zèbre\nsea lion\ncat".encode("utf-16"), "as UTF-8 text"),
        ("name\nzèbre\nsea lion\ncat".encode(), "4 classes are listed"),
        ("0,zèbre\n1,sea lion\n2,cat".encode(), "missing from the classes"),
    ],
)
def test_class_lists_that_leave_doubt(tmp_path, content, message):
    (tmp_path / "classes.txt").write_bytes(content)
    with pytest.raises(SpecdynError, match=message):
        labels(write_images(tmp_path / "images", CLASSES), classes=tmp_path / "classes.txt")


@pytest.mark.parametrize("shape", [(5,), (2, 5)])
def test_priors(tmp_path, shape):
    vectors = np.random.default_rng(0).standard_normal(shape)
    np.savetxt(tmp_path / "numpy.txt", vectors, header="a comment")
    plain = {"index": False, "header": False}
    frame = pd.DataFrame(vectors)
    frame.to_csv(tmp_path / "excel.CSV", encoding="utf-8-sig", lineterminator="\r\n", **plain)
    frame.to_csv(tmp_path / "quoted.csv", quoting=1, **plain)
    frame.to_csv(tmp_path / "tabs.tsv", sep="\t", **plain)
    for file in tmp_path.iterdir():
        np.testing.assert_array_equal(specdyn.priors.load_vectors(file), vectors)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1,2\n0.5,0.25,1.0\n", "as headings do"),
        (",0,1\n0,0.5,0.25\n", "without headings"),
        ("0,5;0,25;1\n", "convert string '5;0'"),
        ("1,2,3\n4,5\n", "number of columns changed"),
        ("\n", "holds no numbers"),
    ],
)
def test_priors_that_leave_doubt(tmp_path, text, message):
    (tmp_path / "prior.csv").write_text(text)
    with pytest.raises(SpecdynError, match=message):
        specdyn.priors.load_vectors(tmp_path / "prior.csv")
