import copy
import json
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from members.backbones.backbone import Backbone
from members.backbones.lora import AdaptedBackbone, one_batch
from members.specs import LoraConfig
from orchestrator.config.files import load_config
from orchestrator.progress import Reporter
from orchestrator.run import Run
from orchestrator.storage.run_folder import open_folder
from orchestrator.training.defaults import load_for

pytestmark = pytest.mark.slow  # Importing transformers and timm takes seconds.


@pytest.mark.parametrize("kind", ["text", "images"])
def test_members_equal_separate_peft_models_while_lower_blocks_run_once(kind, bert, factory):
    import peft

    torch.manual_seed(0)
    if kind == "text":
        backbone, lowest = Backbone.pretrained(f"hf:{bert}", {}), "encoder.layer.0.output"
        inputs = torch.randint(1, 17, (3, 40)) * (torch.arange(40) < torch.tensor([[40], [5], [9]]))
    else:
        backbone, lowest = Backbone.pretrained(factory, {}), "1.conv"
        inputs = torch.randn(3, 3, 12, 12)
    plain, runs = copy.deepcopy(backbone.network()), []
    backbone.network().get_submodule(lowest).register_forward_hook(
        lambda *call: runs.append(len(call[2]))
    )
    shared = AdaptedBackbone(backbone, LoraConfig(rank=2, blocks=2))
    members = [shared.new_adapters() for _ in range(3)]
    for member in members:
        for weight in member.parameters():
            torch.nn.init.normal_(weight, std=0.3)
    with one_batch():
        found = [shared.features(member, inputs) for member in members]
    torch.stack(found).sin().sum().backward()
    assert sum(runs) == len(inputs)

    for member, features in zip(members, found, strict=True):
        settings = peft.LoraConfig(r=2, lora_alpha=4, target_modules=shared.targets)
        own = peft.inject_adapter_in_model(settings, copy.deepcopy(plain))
        assert not own.load_state_dict(member.state_dict(), strict=False).unexpected_keys
        if kind == "text":
            texts = [own(input_ids=ids[ids > 0][None] - 1).last_hidden_state for ids in inputs]
            expected = torch.cat([hidden.mean(1) for hidden in texts])
        else:
            expected = own(inputs).mean((2, 3))
        expected.sin().sum().backward()
        torch.testing.assert_close(features, expected, atol=1e-4, rtol=1e-4)
        for name, weight in member.named_parameters():
            torch.testing.assert_close(
                weight.grad, own.get_parameter(name).grad, atol=1e-3, rtol=1e-3
            )


def test_all_kinds_of_member_hold_one_copy_of_the_backbone(bert):
    backbone = pickle.loads(pickle.dumps(Backbone.pretrained(f"hf:{bert}", {})))
    frozen = {weight.data_ptr() for weight in backbone.network().parameters()}
    for rank in (1, 2):
        network = AdaptedBackbone(backbone, LoraConfig(rank))._network
        assert {
            p.data_ptr() for name, p in network.named_parameters() if "lora_" not in name
        } == frozen


def test_a_run_resumes_exactly_from_checkpoints_without_frozen_weights(on_text, tmp_path, stored):
    config = load_config(
        on_text, {"ensemble.finetune": "lora", "train.epochs": 2, "checkpoint.every": 0}
    )

    def train(name, resume=False, epochs=None):
        with open_folder(tmp_path / name, resume) as folder:
            running = Run(config, load_for(config), folder, Reporter()).epochs()
            for losses in running:
                if losses["epoch"] == epochs:
                    running.close()
        return folder.path

    parted = train("parted", epochs=1)
    assert json.loads((parted / "run.json").read_text())["status"] != "finished"
    names = load_file(next(parted.glob("checkpoints/*/member-0.safetensors")))
    assert all("lora_" in name or "/head." in name for name in names)
    np.testing.assert_array_equal(
        stored(train("parted", resume=True))[1], stored(train("whole"))[1]
    )
