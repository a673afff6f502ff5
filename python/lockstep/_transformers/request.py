"""What decides a model's graph. This module imports neither PyTorch nor Transformers."""

import contextlib
import json
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep import _model_folder

CAUSAL_LM = "CAUSAL_LM"
SEQUENCE_CLASSIFICATION = "SEQUENCE_CLASSIFICATION"
IMAGE_CLASSIFICATION = "IMAGE_CLASSIFICATION"

_MOST_HEADER_BYTES = 100_000_000


@dataclass
class GraphRequest:
    # The folder's config.json, and the job's `model.config`.
    config: dict[str, Any]
    overrides: dict[str, Any]
    task: str
    config_sha256: str
    # Whether `model.weights` replaces some of the folder's weights.
    has_other_weights: bool = False
    # The shape of each tensor in the folder's files, if the job starts from them.
    stored: dict[str, list[int]] = field(default_factory=dict)
    starts_at_random: bool = False
    # The data's number of classes, or 0 if that is unknown, and their names if they have any.
    classes: int = 0
    label_names: list[str] = field(default_factory=list)
    # The token with which the data would be padded, if the config names none.
    pad_token: int | None = None
    # The inputs of the model that the data has besides the usual ones.
    further_inputs: list[str] = field(default_factory=list)
    # Whether the job asks for packing, which is then why `position_ids` is one of those.
    packs: bool = False
    # The length of a side of the images, or 0.
    image_size: int = 0


def read_shapes(path: Path) -> dict[str, list[int]]:
    """Reads the header of a safetensors file. If it is damaged, the engine says so later."""
    with (
        contextlib.suppress(
            OSError, ValueError, LookupError, TypeError, AttributeError, struct.error
        ),
        path.open("rb") as file,
    ):
        (size,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(min(size, _MOST_HEADER_BYTES)))
        header.pop("__metadata__", None)
        return {name: [int(size) for size in entry["shape"]] for name, entry in header.items()}
    return {}


def weight_files(folder: Path) -> list[Path]:
    """Lists the safetensors files that `from_pretrained` would read."""
    names = _model_folder.whole_weights(folder)
    if "model.safetensors" in names:
        names = {"model.safetensors"}
    return [folder / name for name in sorted(names) if name.endswith(".safetensors")]
