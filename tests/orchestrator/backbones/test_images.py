import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import ensemblage
from members import references
from members.backbones.lora import find_blocks
from orchestrator.config.files import load_config
from orchestrator.training.defaults import load_for

pytestmark = pytest.mark.slow  # Importing transformers and timm takes seconds.

TIMM = {"backbone": "timm:test_resnet", "backbone_args": {"pretrained": False}}
TORCHVISION = {"backbone": "torchvision:shufflenet_v2_x0_5", "backbone_args": {"weights": None}}


def load(pictures, settings):
    return load_for(load_config({"data.source": "<memory>"}, settings), pictures)


@pytest.mark.parametrize("grey", [False, True])
def test_a_backbone_gets_its_own_size_and_normalisation(pictures, factory, grey):
    pixels, labels = pictures
    pixels = pixels[..., :1] if grey else pixels
    settings = {"ensemble.backbone": factory, "ensemble.finetune": "full"}
    assert load((pixels, labels), settings).splits["test"].inputs(np.arange(2)).shape == (
        2,
        3,
        12,
        12,
    )
    test = load((pixels, labels), settings | {"data.image_size": 10}).splits["test"]
    expected = (pixels[test.rows] / 255 - (0.5, 0.4, 0.3)) / (0.2, 0.3, 0.4)
    np.testing.assert_allclose(
        test.inputs(np.arange(len(test))).permute(0, 2, 3, 1), expected, atol=1e-5
    )


def test_a_mixed_ensemble_gives_its_stored_predictions_from_raw_images(
    fit, pictures, factory, stored, tmp_path
):
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    ViTModel(ViTConfig(image_size=32, patch_size=16, **sizes)).save_pretrained(tmp_path / "vit")
    ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "vit")
    members = [
        TIMM | {"count": 4},
        TIMM | {"finetune": "lora", "lora_blocks": 1},
        TORCHVISION,
        {"backbone": f"hf:{tmp_path / 'vit'}", "finetune": "lora"},
        {"backbone": factory, "finetune": "full"},
        {"model": "mlp"},
    ]
    run = fit({"ensemble.members": members, "data.image_size": 32, "train.epochs": 1}, pictures)
    rows, expected = stored(run)
    assert len(list(run.path.rglob("model.safetensors"))) == 3
    Path(factory.rpartition(":")[0]).unlink()
    np.testing.assert_allclose(
        ensemblage.load(run.path).outputs(pictures[0][rows]), expected, atol=1e-4
    )
    with pytest.raises(ValueError, match=r"would run 'code/.*nets.py:net'"):
        ensemblage.load(run.path, trust_code=False)


def test_heads_are_fused_and_a_factory_is_rebuilt_without_its_download(fit, pictures, factory):
    run = fit({"ensemble.backbone": factory}, pictures)
    assert load_config(run.path / "config.yaml").ensemble.fuse is True
    assert sys.modules[references.resolve(factory).__module__].calls == [True, False]


def test_augmented_images_pass_through_the_backbone_at_each_step(fit, pictures, factory, stored):
    settings = {"ensemble.backbone": factory, "data.augment": ["crop"]}
    train, rows = load(pictures, settings).splits["train"], np.arange(8)
    assert torch.equal(train.inputs(rows, 1), train.inputs(rows, 1))
    assert not torch.allclose(train.inputs(rows, 1), train.inputs(rows))
    run = fit(settings, pictures)
    rows, expected = stored(run)
    np.testing.assert_allclose(
        ensemblage.load(run.path).outputs(pictures[0][rows]), expected, atol=1e-4
    )


@pytest.mark.parametrize("with_backbone", [False, True])
def test_a_table_of_image_paths_is_a_source(
    fit, pictures, factory, stored, tmp_path, with_backbone
):
    names = [f"{k}.png" for k in range(60)]
    for name, pixels in zip(names, pictures[0], strict=True):
        Image.fromarray(pixels).save(tmp_path / name)
    frame, table = pd.DataFrame({"photo": names, "label": pictures[1]}), tmp_path / "photos.csv"
    frame.assign(**{"age": np.arange(60) % 7} if with_backbone else {}).to_csv(table, index=False)
    settings = {"data.source": table, "ensemble.backbone": factory if with_backbone else None}
    run = fit(settings)
    rows, expected = stored(run)
    ensemble = ensemblage.load(run.path)
    np.testing.assert_allclose(ensemble.outputs(table)[:, rows], expected, atol=1e-4)
    assert list(ensemble.predict(table).file) == names
    (tmp_path / "7.png").unlink()
    with pytest.raises(
        ValueError, match=r"line 9: column 'photo' holds '7.png', but .* does not exist"
    ):
        fit(settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "timm:resnet_18"}, r"Did you mean timm:resnet18\?"),
        ({"backbone": "torchvision:resnet_18"}, r"Did you mean torchvision:resnet18\?"),
        ({"finetune": "lora"}, "finetune needs ensemble.backbone"),
        (
            {
                "backbone": "timm:test_vit",
                "backbone_args": {"pretrained": False, "dynamic_img_size": False},
            },
            "trained on images of 160 by 160",
        ),
    ],
)
def test_a_wrong_backbone_is_explained(fit, pictures, settings, message):
    with pytest.raises(ValueError, match=message):
        fit({"ensemble": settings, "data.image_size": 32}, pictures)


@pytest.mark.parametrize(
    ("name", "count", "last"),
    [
        ("resnet18", 8, "layer4.1"),
        ("convnext_tiny", 18, "stages.3.blocks.2"),
        ("vit_tiny_patch16_224", 12, "blocks.11"),
    ],
)
def test_blocks_are_found(name, count, last):
    import timm

    blocks = find_blocks(timm.create_model(name, num_classes=0, device="meta"))
    assert (len(blocks), blocks[-1]) == (count, last)


def test_features_beyond_memory_are_mapped_and_train_alike(fit, outputs, pictures, factory):
    keys = {"ensemble.backbone": factory, "ensemble.size": 2, "data.limit": None}
    mapped = load(pictures, keys | {"data.memory_gb": 0}).splits["train"]

    memory, disk = (fit(keys | {"data.memory_gb": size}, pictures) for size in (1, 0))

    assert mapped.is_on_disk
    np.testing.assert_array_equal(outputs(disk), outputs(memory))
