"""Seeded images that a classifier should not trust: drawn from nothing, or made by spoiling ordinary ones."""

import string

import numpy as np
from PIL import Image, ImageDraw, ImageFilter


def noise(image, random):
    return random.integers(0, 256, image.shape)


def flat_colour(image, random):
    return np.broadcast_to(random.integers(0, 256, 3), image.shape)


def text(image, random):
    """Dark lines of letters on a pale page."""
    side = len(image)
    page = Image.new("RGB", (side, side), tuple(random.integers(215, 256, 3)))
    lines = "\n".join("".join(random.choice(list(string.ascii_letters + " " * 9), 40)) for _ in range(12))
    size = int(random.integers(side // 5, side // 2))
    ImageDraw.Draw(page).text((1, 0), lines, tuple(random.integers(0, 70, 3)), font_size=size, spacing=1)
    return np.asarray(page)


def blurred(image, random):
    return np.asarray(Image.fromarray(image).filter(ImageFilter.GaussianBlur(1.5 * len(image) / 32)))


def dark(image, random):
    return 0.2 * image


def noisy(image, random):
    return image + random.normal(0, 20, image.shape)


KINDS = (noise, flat_colour, text, blurred, dark, noisy)


def foreign_images(ordinary):
    """From uint8 images [N, H, W, 3], as many of each kind, by name."""
    random = np.random.default_rng(0)
    return {
        kind.__name__.replace("_", " "): np.stack([kind(image, random) for image in ordinary])
        .clip(0, 255)
        .astype(np.uint8)
        for kind in KINDS
    }
