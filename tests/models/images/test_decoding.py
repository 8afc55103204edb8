import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from torchvision import transforms

from calibserve.models.errors import ImageError, OversizedImageError, UnsupportedImageError
from calibserve.models.images.decoding import FORMATS, open_image
from calibserve.models.images.preprocessing import Preprocessing
from support.data import encoded, picture

RGB = Preprocessing(32, (0.5,) * 3, (0.5,) * 3, resize=32)


def pixels(data, preprocessing=RGB):
    return preprocessing(open_image(data)).astype(int)


def png(width, height, depth, colour, rows, **extra):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + b"".join(chunk(k.encode(), v) for k, v in extra.items())
        + body
        + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(kind, orientation):
    upright = picture(size=(96, 48))
    stored = upright.copy()
    stored.getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(ImageOps.exif_transpose(stored), kind, exif=exif, **({} if kind == "TIFF" else {"quality": 95}))
    assert abs(pixels(data) - pixels(encoded(upright))).mean() < 4


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "PNG"), ("1", "PNG"), ("P", "PNG"), ("P", "BMP"), ("LA", "PNG"), ("CMYK", "JPEG"), ("CMYK", "TIFF")],
)
def test_modes_convert(mode, kind):
    image = picture().convert(mode)
    assert abs(pixels(encoded(image, kind)) - np.asarray(image.convert("RGB"))).mean() < 4


@pytest.mark.parametrize(("dtype", "kind"), [("<u2", "PNG"), ("<u2", "TIFF"), (">u2", "TIFF")])
def test_sixteen_bit_grey_is_scaled(dtype, kind):
    grey = np.asarray(picture().convert("L"))
    assert np.array_equal(pixels(encoded(Image.fromarray((grey.astype(int) * 257).astype(dtype)), kind))[..., 1], grey)


def test_a_gif_gives_its_first_frame():
    frames = [Image.new("RGB", (32, 32), colour) for colour in ("red", "blue")]
    assert pixels(encoded(frames[0], "GIF", save_all=True, append_images=frames[1:]))[0, 0].tolist() == [255, 0, 0]


TRANSPARENT = {
    "alpha": encoded(Image.new("RGBA", (8, 8), (9, 99, 9, 0))),
    "grey alpha": encoded(Image.new("LA", (8, 8), (9, 0))),
    "webp": encoded(Image.new("RGBA", (8, 8), (9, 99, 9, 0)), "WEBP", lossless=True, exact=True),
    "gif": encoded(Image.new("P", (8, 8), 0), "GIF", transparency=0),
    "palette": png(1, 1, 8, 3, [b"\0"], PLTE=b"\1\2\3", tRNS=b"\0"),
    "tRNS colour": png(1, 1, 8, 2, [b"\1\2\3"], tRNS=b"\0\1\0\2\0\3"),
    "tRNS 16-bit colour": png(1, 1, 16, 2, [b"\1\2\3\4\5\6"], tRNS=b"\1\2\3\4\5\6"),
    "tRNS grey": png(1, 1, 8, 0, [b"\7"], tRNS=b"\0\7"),
    "tRNS 1-bit grey": png(1, 1, 1, 0, [b"\0"], tRNS=b"\0\0"),
    "tRNS 2-bit grey": png(1, 1, 2, 0, [b"\x40"], tRNS=b"\0\1"),
    "tRNS 4-bit grey": png(1, 1, 4, 0, [b"\x30"], tRNS=b"\0\3"),
    "tRNS 16-bit grey": png(1, 1, 16, 0, [b"\7\1"], tRNS=b"\7\1"),
}


@pytest.mark.parametrize("kind", TRANSPARENT)
def test_hidden_pixels_become_white(kind):
    assert (pixels(TRANSPARENT[kind]) == 255).all()


def test_half_transparency_is_blended():
    assert pixels(encoded(Image.new("RGBA", (8, 8), (0, 0, 0, 128))))[0, 0].tolist() == [127] * 3


@pytest.mark.parametrize("size", [(500, 375), (333, 517), (40, 41), (17, 90), (300, 11)])
def test_resize_and_crop_are_torchvisions(size):
    image = Image.fromarray(np.random.default_rng(0).integers(50, 206, (*size, 3), np.uint8))  # Never clips.
    for mode, resize in (("crop", 73), ("stretch", (73, 73))):
        theirs = transforms.CenterCrop(64)(transforms.Resize(resize, Image.BICUBIC)(image))
        ours = pixels(encoded(image), Preprocessing(64, RGB.mean, RGB.std, 73, mode, "bicubic"))
        assert abs(ours - np.asarray(theirs)).max() <= (2 if size == (300, 11) else 0)


def test_a_large_jpeg_decodes_at_reduced_scale_to_nearly_the_same_pixels():
    data = encoded(picture(size=(4001, 3003)), "JPEG")
    image = open_image(data)
    reduced = RGB(image).astype(int)
    assert image.size == (501, 376)
    assert abs(reduced - RGB(open_image(data).convert("RGB"))).max() <= 2


def test_a_long_thin_image_is_never_enlarged_whole():
    assert pixels(encoded(Image.new("L", (60_000, 1), 9)), Preprocessing(1024, (0,), (1,), 1024)).shape == (
        1024,
        1024,
        1,
    )


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (encoded(picture(), "PPM"), UnsupportedImageError),
        (encoded(picture().convert("F"), "TIFF"), UnsupportedImageError),
        (png(12_000, 12_000, 8, 0, []), OversizedImageError),
        (png(2**20, 2**20, 8, 0, []), OversizedImageError),
    ],
    ids=["ppm", "float", "144 megapixels", "a terapixel"],
)
def test_refusals(data, error):
    with pytest.raises(error):
        pixels(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FORMATS)
def test_a_truncated_file_is_refused_and_a_damaged_one_never_crashes(kind, mutations):
    data = encoded(picture(size=(64, 64)), kind)
    with pytest.raises(ImageError):
        pixels(data[: len(data) * 3 // 4])
    for mutated in mutations(data):
        try:
            shape = pixels(mutated).shape
        except ImageError:
            continue
        assert shape == RGB.shape
