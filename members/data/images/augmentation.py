"""Random crops and flips of whole batches of [n, H, W, C] pixels."""

import numpy as np
import torch


def draw_moves(count: int, padding: int, flip: bool, seed: int) -> np.ndarray:
    """[3, n] int64: each crop's top and left edge in the padded image, and 1 to flip it."""
    ends = np.array([[2 * padding + 1], [2 * padding + 1], [1 + flip]])
    return (np.random.default_rng(seed).random((3, count)) * ends).astype(np.int64)


def move_on_host(
    pixels: np.ndarray, moves: np.ndarray, padding: int, black: float = 0
) -> np.ndarray:
    """Copies whole image rows, which on a CPU is several times faster than a gather."""
    count, height, width, channels = pixels.shape
    top, left, flipped = moves
    shape = (count, height + 2 * padding, width + 2 * padding, channels)
    padded = np.full(shape, black, pixels.dtype)
    padded[:, padding : padding + height, padding : padding + width] = pixels
    windows = np.lib.stride_tricks.sliding_window_view(
        padded.reshape(count, height + 2 * padding, -1), (height, width * channels), axis=(1, 2)
    )
    moved = windows[np.arange(count), top, left * channels].reshape(pixels.shape)
    chosen = np.flatnonzero(flipped)
    originals = moved[chosen]
    mirrored = np.empty_like(originals)
    for channel in range(channels):  # NumPy is slow where the innermost axis is short.
        mirrored[..., channel] = originals[:, :, ::-1, channel]
    moved[chosen] = mirrored
    return moved


def move_on_device(
    pixels: torch.Tensor, moves: torch.Tensor, padding: int, black: float = 0
) -> torch.Tensor:
    """The same result as one gather, which never waits for the device."""
    count, height, width, _ = pixels.shape
    top, left, flipped = moves[:, :, None]
    padded = torch.nn.functional.pad(pixels, (0, 0, *[padding] * 4), value=black)
    each, down, across = (torch.arange(n, device=pixels.device) for n in (count, height, width))
    columns = left + torch.where(flipped > 0, width - 1 - across, across)
    return padded[each[:, None, None], (top + down)[:, :, None], columns[:, None, :]]
