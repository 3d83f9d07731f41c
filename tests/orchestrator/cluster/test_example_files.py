"""The files in configs/cluster, as far as they can be checked without a cloud."""

import json
import shlex
from pathlib import Path

from ruamel.yaml import YAML

from orchestrator.config.files import load_config, parse_overrides, shipped_configs


def example(name):
    return YAML(typ="safe").load(shipped_configs() / "cluster" / name)


def test_launcher_file_passes_rays_schema():
    import jsonschema
    import ray

    schema = json.loads(
        Path(ray.__file__).with_name("autoscaler").joinpath("ray-schema.json").read_text()
    )

    assert not list(jsonschema.Draft7Validator(schema).iter_errors(example("ray-cluster.yaml")))


def test_rayjob_has_a_gpu_for_each_worker_of_its_command():
    job = example("rayjob.yaml")["spec"]
    overrides = [word for word in shlex.split(job["entrypoint"]) if "=" in word]

    config = load_config({}, parse_overrides(overrides))

    assert config.cluster.workers == job["rayClusterSpec"]["workerGroupSpecs"][0]["replicas"]
