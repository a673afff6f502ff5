"""The decoder gives exactly Pillow's pixels, for files of every kind that are drawn at random."""

import io
import random
import subprocess

import image_files
import numpy as np
import pytest
from harness import BUILT, sweep
from PIL import Image, ImageOps

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")

SEEDS = sweep(range(10), quick=[0])


def pillow_pixels(content):
    """Returns the pixels as `exif_transpose` turns them, or None if Pillow refuses the file."""
    try:
        return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB"))
    except Exception:  # Pillow has no one exception for a damaged file.
        return None


def decode(folder, contents):
    """Returns the pixels of each file, or None if it is refused, and the names of its losses."""
    paths = [folder / f"{number}.image" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    command = [BUILT / "tests/engine/read_files", *paths]
    lines = subprocess.check_output(command, text=True, timeout=300).splitlines()
    for path, line in zip(paths, lines, strict=True):
        _, *losses, outcome = line.split()
        pixels = np.asarray(Image.open(path.with_suffix(".ppm"))) if outcome == "read" else None
        yield path, pixels, set(losses)


def losses_in_pillow(content):
    image = Image.open(io.BytesIO(content))
    losses = {
        "clipped": image.mode == "I;16" and np.asarray(image).max() > 255,
        "animated": image.format != "MPO" and getattr(image, "is_animated", False),
    }
    return {name for name, occurs in losses.items() if occurs}


@pytest.mark.parametrize("seed", SEEDS)
def test_sound_files_have_pillows_pixels(tmp_path, seed):
    rng = random.Random(seed)
    contents = [kind(rng) for kind in image_files.KINDS for _ in range(60)]
    contents += [kind(rng) for kind in (image_files.png, image_files.jpeg) for _ in range(300)]
    for content, (path, pixels, losses) in zip(contents, decode(tmp_path, contents), strict=True):
        assert pixels is not None, path
        assert np.array_equal(pixels, pillow_pixels(content)), path
        assert losses == losses_in_pillow(content), path


@pytest.mark.parametrize("seed", SEEDS)
def test_a_truncated_file_is_refused_unless_it_has_all_its_pixels(tmp_path, seed):
    rng = random.Random(seed)
    wholes = [kind(rng) for kind in image_files.KINDS for _ in range(60)]
    cuts = [whole[: -rng.choice([1, 2, 3, 20, rng.randrange(1, len(whole))])] for whole in wholes]
    refused = 0
    for whole, (path, pixels, _) in zip(wholes, decode(tmp_path, cuts), strict=True):
        refused += pixels is None
        if pixels is not None:
            # A PNG may have lost its orientation with its last chunks.
            want = pillow_pixels(whole)
            assert np.array_equal(np.sort(pixels, None), np.sort(want, None)), path
    assert 100 < refused < 250


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_file_is_refused_or_has_pillows_pixels(tmp_path, seed):
    rng = random.Random(seed)
    contents = [bytearray(kind(rng)) for kind in image_files.KINDS for _ in range(100)]
    for content in contents:
        content[rng.randrange(len(content))] = rng.choice([0, 255, rng.randrange(256)])
    agreed = warned = 0
    for content, (path, pixels, losses) in zip(contents, decode(tmp_path, contents), strict=True):
        want = pillow_pixels(content)
        if pixels is None or want is None:
            continue
        # Two readers of damaged EXIF may disagree on the orientation.
        assert np.array_equal(np.sort(pixels, None), np.sort(want, None)), path
        agreed += 1
        warned += "damaged" in losses
    assert agreed > 150
    assert warned > 10
