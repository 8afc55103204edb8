import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps
from torchvision import transforms

from calibserve.models.errors import ImageError, OversizedImageError, UnsupportedImageError
from calibserve.models.images.decoding import FORMATS, open_image
from calibserve.models.images.pixels import to_pixels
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


def tiff(levels, bits, photometric, order):
    """One row of grey levels, uncompressed."""
    row = np.array(levels, f"{order}u2").tobytes() if bits == 16 else bytes.fromhex("".join(f"{x:03x}" for x in levels))
    tags = {256: len(levels), 257: 1, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 1, 279: len(row)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(row))
    return head + row + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("stored", [((65535, 0), 16, 0, "<"), ((65535, 0), 16, 0, ">"), ((0, 4095), 12, 1, "<")])
def test_a_deep_tiff_says_which_level_is_white(stored):
    grey = Preprocessing((1, 2), (0,), (1,), (1, 2))
    assert pixels(tiff(*stored), grey).ravel().tolist() == [0, 255]


def exif_with(tag, kind, value):
    """A quarter turn, and a tag whose value has a type that the standard does not give it."""
    entries = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", tag, kind, 2, value)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, 3) + entries + struct.pack("<HHII", 0x0128, 3, 1, 2) + bytes(4)


def with_chunk(data, before, kind, body, checksum=None):
    at = data.index(before) - 4
    checksum = checksum or struct.pack(">I", zlib.crc32(kind + body))
    return data[:at] + struct.pack(">I", len(body)) + kind + body + checksum + data[at:]


UPRIGHT = picture(size=(96, 48))
TURNED = UPRIGHT.transpose(Image.Transpose.ROTATE_90)
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
BAD_METADATA = {
    "junk EXIF in a PNG": encoded(UPRIGHT, exif=b"not EXIF at all"),
    "junk EXIF in a WebP": encoded(UPRIGHT, "WEBP", quality=95, exif=b"not EXIF at all"),
    "text for a resolution": encoded(TURNED, "JPEG", quality=95, exif=exif_with(0x011A, 2, b"7\0")),
    "numbers for a name": encoded(TURNED, "JPEG", quality=95, exif=exif_with(0x013E, 2, b"a\0")),
    "a short JFIF segment": b"\xff\xd8\xff\xe0\0\6JFIF" + encoded(UPRIGHT, "JPEG", quality=95)[2:],
    "an RGB profile on CMYK": encoded(UPRIGHT.convert("CMYK"), "JPEG", quality=95, icc_profile=SRGB),
    "a junk profile on CMYK": encoded(UPRIGHT.convert("CMYK"), "TIFF", icc_profile=b"junk"),
    "a wrong checksum": with_chunk(encoded(UPRIGHT), b"IDAT", b"tEXt", b"a\0b", b"oops"),
    "a huge comment first": with_chunk(encoded(UPRIGHT), b"IDAT", b"zTXt", b"a\0\0" + zlib.compress(bytes(2**21))),
    "a huge comment last": with_chunk(encoded(UPRIGHT), b"IEND", b"zTXt", b"a\0\0" + zlib.compress(bytes(2**21))),
}


@pytest.mark.parametrize("kind", BAD_METADATA)
def test_an_image_whose_pixels_decode_is_read_whatever_its_metadata(kind):
    assert abs(pixels(BAD_METADATA[kind]) - pixels(encoded(UPRIGHT))).mean() < 4


def test_heic_is_refused_by_its_name():
    with pytest.raises(UnsupportedImageError, match="HEIC"):
        pixels(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(100))


def test_every_form_of_an_image_gives_the_same_pixels_and_is_left_as_it_was(tmp_path):
    data = encoded(picture(size=(400, 300)), "JPEG", exif=exif_with(0x013E, 2, b"a\0"))
    (tmp_path / "a.jpg").write_bytes(data)
    with Image.open(tmp_path / "a.jpg") as opened:
        for form in (data, tmp_path / "a.jpg", str(tmp_path / "a.jpg"), opened):
            assert np.array_equal(to_pixels(form, RGB), pixels(data))
        opened.load()
        assert abs(to_pixels(opened, RGB) - pixels(data)).max() <= 3
        assert opened.size == (400, 300)
    for image in (UPRIGHT, UPRIGHT.convert("L"), UPRIGHT.convert("RGBA"), picture()):
        assert np.array_equal(to_pixels(np.asarray(image), RGB), pixels(encoded(image)))
    for wrong in (np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8), None, tmp_path / "gone.png"):
        with pytest.raises(ImageError):
            to_pixels(wrong, RGB)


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
