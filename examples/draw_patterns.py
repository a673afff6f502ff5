"""Draws the images for swav.yaml into examples/data/patterns.

They show noisy stripes, and each class has its own combination of colour and direction.
"""

import itertools
from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = {"red": (1, 0.3, 0.3), "green": (0.3, 1, 0.3), "blue": (0.3, 0.3, 1)}
SIDE, IMAGES_PER_CLASS = 48, 40


def main() -> None:
    random = np.random.default_rng(0)
    for colour, direction in itertools.product(COLOURS, ("across", "down")):
        folder = Path(__file__).parent / "data/patterns" / f"{colour}-{direction}"
        folder.mkdir(parents=True, exist_ok=True)
        for index in range(IMAGES_PER_CLASS):
            wave = np.sin(random.uniform(0.5, 1) * np.arange(SIDE) + random.uniform(0, 7))
            stripes = np.tile(0.6 + 0.4 * wave, (SIDE, 1))
            pixels = (stripes.T if direction == "across" else stripes)[..., None] * COLOURS[colour]
            noisy = np.clip(pixels + random.normal(0, 0.05, pixels.shape), 0, 1)
            Image.fromarray((255 * noisy).astype(np.uint8)).save(
                folder / f"{index}.{'png' if index % 2 else 'jpg'}"
            )


if __name__ == "__main__":
    main()
