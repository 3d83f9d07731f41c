"""Learns from a transformers image processor what it does to colours.

Batches are resized and augmented on the device, so the processor itself runs only here.
"""

from typing import Any

import numpy as np

from members.backbones.architecture import Pretrained

_BLACK, _WHITE, _ORANGE = (0, 0, 0), (255, 255, 255), (220, 130, 30)


def read_settings(found: Pretrained, processor: Any) -> None:
    """Sets the size and the normalisation that its settings state."""
    settings, architecture = processor.to_dict(), found.architecture
    size = settings["crop_size" if settings.get("do_center_crop") else "size"]
    height, width = (size.get(side) or size["shortest_edge"] for side in ("height", "width"))
    architecture.image_size = height, width
    architecture.mean, architecture.std = [0.0] * 3, [1.0] * 3
    if settings.get("do_normalize"):
        architecture.mean = np.atleast_1d(settings["image_mean"]).tolist()
        architecture.std = np.atleast_1d(settings["image_std"]).tolist()


def match_colours(found: Pretrained, processor: Any) -> None:
    """Corrects those by what it does to plain images: it may flip channels, or scale twice."""
    architecture = found.architecture
    assert architecture.image_size and architecture.mean and architecture.std
    if len(architecture.mean) != 3:
        return
    black, white, orange = (
        _processed(processor, colour, architecture.image_size)
        for colour in (_BLACK, _WHITE, _ORANGE)
    )
    std = 1 / (white - black)
    mean, restored = -black * std, (orange - black) * std * 255
    architecture.bgr = np.allclose(restored[::-1], _ORANGE, atol=0.5)
    if architecture.bgr:
        mean, std = mean[::-1], std[::-1]
    elif not np.allclose(restored, _ORANGE, atol=0.5):
        found.warnings.append(
            f"The image processor of {architecture.name} does more to colours than scale them, "
            "which is left out. To keep it, apply it in a Dataset."
        )
        return
    # Stated values are kept where they hold, since measured ones have rounding errors.
    if not np.allclose([mean, std], [architecture.mean, architecture.std], atol=1e-4):
        architecture.mean, architecture.std = (
            [float(f"{value:.5g}") for value in values] for values in (mean, std)
        )


def _processed(processor: Any, colour: tuple[int, int, int], size: tuple[int, int]) -> np.ndarray:
    """[3] the middle pixel of an image of one colour, as the network would get it."""
    from PIL import Image

    image = Image.new("RGB", size[::-1], colour)
    (pixels,) = processor(images=[image], return_tensors="pt")["pixel_values"]
    return np.array(pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2].tolist())
