import sys

import pytest

from members import references
from orchestrator.cluster.shipping import CodeSnapshot
from orchestrator.config.files import load_config


@pytest.mark.parametrize("fate", ["missing", "edited"])
def test_a_trial_gets_the_model_file_as_the_sweep_found_it(tmp_path, monkeypatch, fate):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(references, "_folders", [])
    file = tmp_path / "net.py"
    file.write_text("def net(): return 'as found'")
    config = load_config({"data.source": "digits", "ensemble.model": f"{file}:net"})
    snapshot = CodeSnapshot()
    assert snapshot.add(config)
    assert not snapshot.add(config)

    file.unlink() if fate == "missing" else file.write_text("def net(): return 'edited'")

    restored = snapshot.restore(config, tmp_path / "scratch")
    assert references.resolve(restored.ensemble.model)() == "as found"
