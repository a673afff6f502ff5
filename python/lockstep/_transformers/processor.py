"""Turns a model's image processor into the fields of a job's `data`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import torch
import transformers
from torch.nn import functional as F

from lockstep._errors import PreparationError, summary

_FILTERS = {PIL.Image.Resampling.BILINEAR: "BILINEAR", PIL.Image.Resampling.BICUBIC: "BICUBIC"}
# Pillow and PyTorch may round a resized pixel differently, by this many of its 255 levels.
_MOST_LEVELS = 2.5


def _crop(pixels: torch.Tensor, crop: dict[str, Any]) -> torch.Tensor:
    """Makes a crop of 3 × height × width bytes as worker/engine/data/augment.cc does."""
    resize, size = crop["resize"], crop["size"]
    side = min(pixels.shape[1:])
    sides = [
        resize["size"] * (side if resize["square"] else one) // side for one in pixels.shape[1:]
    ]
    resized = F.interpolate(pixels[None], sides, mode=resize["filter"].lower(), antialias=True)[0]
    top, left = ((one - size) // 2 for one in sides)
    return resized[:, top : top + size, left : left + size]


def _possible_crops(processor: Any, size: int) -> Iterator[dict[str, Any]]:
    given = [side for side in dict(processor.size or {}).values() if isinstance(side, int)]
    share = getattr(processor, "crop_pct", None) or 1
    for side in sorted({size, *given, *(int(one / share) for one in given)}):
        for is_square in (True, False):
            if side >= size and processor.resample in _FILTERS:
                resize = {"size": side, "square": is_square, "filter": _FILTERS[processor.resample]}
                yield {"size": size, "resize": resize}


def _statistics(processor: Any) -> dict[str, list[float]]:
    """Returns the `mean` and `std`, which the job takes on a scale from 0 to 1."""
    scale = processor.rescale_factor * 255 if processor.do_rescale else 255
    given = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, std = ((np.broadcast_to(one, 3) / scale).tolist() for one in given)
    return {"mean": mean, "std": std}


def read_processor(folder: Path) -> dict[str, Any]:
    """Returns `mean` and `std`, and either `crops` or the `problem` that there are none.

    Whatever its settings say, the processor is run on images, and must give what the fields do.
    """
    generator = np.random.default_rng(0)
    shapes = [(301, 457, 3), (170, 93, 3)]
    images = [generator.integers(64, 192, shape, np.uint8) for shape in shapes]
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        settings: dict[str, Any] = _statistics(processor)

        def process(image: Any) -> torch.Tensor:
            return processor(PIL.Image.fromarray(image), return_tensors="pt")["pixel_values"][0]

        wanted = [process(image) for image in images]
        plain = process(np.full(shapes[0], [30, 120, 240], np.uint8))[:, 0, 0]
    except Exception as error:  # Each class of processor fails in a way of its own.
        raise PreparationError(
            f"Transformers cannot load its image processor ({summary(error)}); save one in the "
            "folder, or give data.crops, data.mean and data.std"
        ) from error
    mean, std = (torch.tensor(settings[key]).view(3, 1, 1) for key in ("mean", "std"))

    def agrees(pixels: torch.Tensor, processed: torch.Tensor) -> bool:
        levels = (processed * std + mean) * 255
        return levels.shape == pixels.shape and bool((levels - pixels).abs().max() <= _MOST_LEVELS)

    name = type(processor).__name__
    if len(plain) != 3 or not agrees(
        torch.tensor([30, 120, 240]).view(3, 1, 1), plain.view(3, 1, 1)
    ):
        raise PreparationError(
            f"its {name} does more to the colours than a mean and a deviation can; run it "
            "yourself, and give its pixel_values with the labels as data.tensors"
        )
    for crop in _possible_crops(processor, wanted[0].shape[-1]):
        found = (_crop(torch.from_numpy(image).permute(2, 0, 1), crop) for image in images)
        if all(map(agrees, found, wanted)):
            return settings | {"crops": [crop]}
    return settings | {"problem": f"its {name} does more than resize images and crop their middle"}
