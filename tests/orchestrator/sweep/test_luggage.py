import sys

import pytest

from members import references
from orchestrator.cluster.code_snapshot import CodeCache, CodeSnapshot
from orchestrator.config.files import load_config


@pytest.mark.parametrize("fate", ["missing", "edited"])
def test_a_trial_gets_the_model_file_as_the_sweep_found_it(tmp_path, monkeypatch, fate):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(references, "_folders", [])
    file = tmp_path / "net.py"
    file.write_text("def net(): return 'as found'")
    config = load_config({"data.source": "digits", "ensemble.model": f"{file}:net"})
    luggage, locker = CodeSnapshot(), CodeCache()
    assert luggage.pack(config)
    assert not luggage.pack(config)

    file.unlink() if fate == "missing" else file.write_text("def net(): return 'edited'")

    assert references.resolve(locker.unpack(luggage, config).ensemble.model)() == "as found"
    locker.close()
