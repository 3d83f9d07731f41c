"""A sweep with `ensemble.start_from`."""

import numpy as np

import ensemblage

BASE = {"tracking.uri": "none", "train.baselines": False, "ensemble.size": 2}


def test_trials_start_from_the_run_and_know_what_it_has_seen(ray_cluster, tmp_path):
    x = np.random.default_rng(0).normal(size=(200, 3))
    data = x, (x[:, 0] > 0).astype(int)
    first = ensemblage.train(BASE | {"train.epochs": 5}, data=data, out=tmp_path / "a", quiet=True)
    given = {"ensemble.start_from": first.folder, "data.split_seed": 1}
    given |= {"train": {"epochs": 1, "lr": 1e-9}, "sweep.seeds": 1}
    given |= {"sweep": {"space": {"objective.diversity": [0.0, 0.5]}}}

    swept = ensemblage.sweep(BASE | given, data=data, out=tmp_path / "b", quiet=True)

    expected = ensemblage.load(first).outputs(x)
    trials = sorted((tmp_path / "b" / "trials").glob("p*"))
    assert len(trials) == 2
    for trial in trials:
        np.testing.assert_allclose(ensemblage.load(trial).outputs(x), expected, atol=1e-4)
    assert "the run that this one started from trained" in swept.analysis.certificates_withheld
