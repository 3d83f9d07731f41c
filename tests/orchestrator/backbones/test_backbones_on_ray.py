import numpy as np

import ensemblage


def test_workers_train_as_one_process_does(ray_cluster, fit, pictures, factory, stored):
    members = [{"backbone": factory, "count": 2}, {"backbone": factory, "finetune": "full"}]
    settings = {"ensemble.members": members, "data.augment": ["flip"], "train.optimizer": "sgd"}
    on_ray = fit(settings | {"cluster.workers": 2}, pictures)
    np.testing.assert_allclose(stored(on_ray)[1], stored(fit(settings, pictures))[1], atol=1e-4)


def test_a_sweeps_trials_share_one_stored_backbone(ray_cluster, pictures, factory, tmp_path):
    config = {
        "ensemble": {"size": 2, "backbone": factory},
        "train.epochs": 2,
        "cluster": {"device": "cpu", "cpus_per_worker": 1},
        "tracking.uri": "none",
        "sweep": {"space": {"objective.diversity": [0, 0.5]}, "seeds": 1, "concurrency": 1},
    }
    ensemblage.sweep(config, data=pictures, out=tmp_path / "sweep", quiet=True)
    files = list(tmp_path.glob("sweep/trials/*/model/backbones/*/model.safetensors"))
    assert len(files) == 2 and files[0].samefile(files[1])
    assert len(ensemblage.predict(tmp_path / "sweep", pictures[0])) == 60
