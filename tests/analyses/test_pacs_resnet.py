import importlib

import timm

import specdyn
from tests.helpers import write_images


def test_the_script_trains_what_its_factory_loads(tmp_path, monkeypatch):
    script, create = importlib.import_module("pacs_resnet"), timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda *a, **k: create(*a, **k | {"pretrained": False})
    )
    monkeypatch.setattr(script, "SIZE", 32)
    for domain in script.SOURCES:
        write_images(tmp_path / "pacs" / domain, "abcdefg", each=5)
    script.main([f"--data={tmp_path / 'pacs'}", f"--out={tmp_path / 'out'}", "--steps=3"])
    train, val = (
        {f.relative_to(f.parents[1]) for f in (tmp_path / "out" / s).glob("*/*")}
        for s in ("train", "val")
    )
    assert (len(train), len(val), train & val) == (56, 14, set())
    loaded = specdyn.load_classifier("pacs_resnet:classifier", tmp_path / "out" / "run", 3)
    assert loaded.model.bn1.num_batches_tracked == 3
