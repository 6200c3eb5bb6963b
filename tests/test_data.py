"""Decoding of image files in the formats and modes that users have."""

import struct

import numpy as np
import pytest
from PIL import Image

from must_da.data import read_image

GREY = np.kron(np.array([[0, 80], [160, 240]], np.uint8), np.ones((16, 16), np.uint8))
RGB = GREY[..., None].repeat(3, axis=2)


@pytest.mark.parametrize(
    "name, mode",
    [
        ("a.JPG", "RGB"),
        ("a.jpeg", "CMYK"),
        ("a.png", "L"),
        ("a.PNG", "P"),
        ("a.webp", "RGB"),
        ("a.tif", "CMYK"),
        ("a.bmp", "P"),
    ],
)
def test_formats_and_modes_decode_alike(name, mode):
    options = {"quality": 100} if mode == "RGB" else {}
    Image.fromarray(GREY).convert(mode).save(name, **options)
    assert np.abs(read_image(name, 32).astype(int) - RGB).max() <= 4


def test_sixteen_bits_transparency_and_exif_rotation():
    Image.fromarray(GREY.astype(np.uint16) * 257).save("deep.png")
    assert np.array_equal(read_image("deep.png", 32), RGB)
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save("clear.png")
    assert (read_image("clear.png", 8) == 255).all()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save("turned.png", exif=exif)
    assert np.array_equal(read_image("turned.png", 32), RGB)


def test_fifty_megapixels():
    Image.fromarray(GREY).resize((8192, 6144), Image.Resampling.NEAREST).save("large.jpg")
    assert np.abs(read_image("large.jpg", 32).astype(int) - RGB).mean() < 3


@pytest.mark.parametrize("dtype, scale, offset", [(np.uint16, 16, 0), (np.float32, 1, 0), (np.int32, 8, -1000)])
def test_twelve_bit_float_and_signed_pixels_keep_their_contrast(dtype, scale, offset):
    Image.fromarray((GREY.astype(int) * scale + offset).astype(dtype)).save("deep.tif")
    assert np.unique(read_image("deep.tif", 32)).tolist() == [0, 85, 170, 255]


def test_a_mistyped_exif_tag_does_not_prevent_rotation():
    entries = [struct.pack(">HHI4s", 0x0112, 3, 1, b"\0\6"), struct.pack(">HHI4s", 0x011A, 2, 3, b"72")]
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + b"".join(entries) + bytes(4)  # XResolution as text.
    Image.fromarray(np.rot90(RGB)).save("turned.jpg", exif=exif, quality=100)
    assert np.abs(read_image("turned.jpg", 32).astype(int) - RGB).max() <= 4
