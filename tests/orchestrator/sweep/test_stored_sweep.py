"""A sweep as format 1 first wrote it. Never rewrite the sample: add one for a new format."""

import json
import shutil
from pathlib import Path

import pytest

import ensemblage

SAMPLE = Path(__file__).parent / "format_1"


def test_a_stored_sweep_resumes_without_training_and_keeps_its_verdict(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "sweep")
    then = json.loads((SAMPLE / "sweep.json").read_text())
    now = ensemblage.sweep(folder, resume=True, quiet=True).analysis
    assert (now.winner, now.control) == (then["winner"], then["control"])
    for key in ("validation_loss", "test_loss", "test_diversity", "seconds"):
        assert [t[key] for t in now.trials] == pytest.approx([t[key] for t in then["trials"]])
    assert len(ensemblage.load(SAMPLE).members) == 2
    assert len(ensemblage.load(folder / "ensemble").members) == now.ensemble["size"]
