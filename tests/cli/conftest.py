import json
import sys

import pytest

from specdyn.cli.app import main


@pytest.fixture
def cli(monkeypatch, capsys):
    def cli(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["specdyn", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert stop.value.code == int(fails), err
        if fails:
            assert not out and err.startswith("error: ") and err.count("\n") == 1
            return err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in arguments else out

    return cli
