from contextlib import ExitStack

import numpy as np

import ensemblage
from orchestrator.cluster.encoding import RayMapper
from orchestrator.config.files import load_config
from orchestrator.training.defaults import load_for
from tests.orchestrator.cluster.project import Notes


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


def test_ray_data_computes_the_features_that_go_to_disk(ray_cluster, pictures):
    backbone = {"backbone": "torchvision:shufflenet_v2_x0_5", "backbone_args": {"weights": None}}
    data = {"source": "<memory>", "validation": 0, "test": 0, "image_size": 16}
    config, said = (
        load_config({"data": data, "ensemble": backbone, "cluster.device": "cpu"}),
        Notes(),
    )
    here = load_for(config, pictures).splits["train"]
    config.data.memory_gb = 0

    with ExitStack() as sessions:
        mapper = RayMapper(config.cluster, sessions, said, verbose=False)
        there = load_for(config, pictures, mapper=mapper).splits["train"]

    assert said.notes and said.notes[0].startswith("Encoding on Ray Data")
    np.testing.assert_allclose(there.inputs(np.arange(60)), here.inputs(np.arange(60)), atol=1e-3)
