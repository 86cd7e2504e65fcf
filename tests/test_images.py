import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import jtrace

PIXELS = np.kron(
    np.uint8([[[200, 30, 30], [30, 200, 30], [30, 30, 200]], [[0, 0, 0], [128, 128, 128], [250, 250, 0]]]),
    np.ones((16, 16, 1), np.uint8),
)
PHOTO = Image.fromarray(PIXELS)


def saved(tmp_path, image, name, **options):
    image.save(tmp_path / name, **options)
    return jtrace.read_image(tmp_path / name)


@pytest.mark.parametrize(
    ("image", "name"),
    [
        (PHOTO.quantize(), "a.png"),
        (PHOTO.quantize(), "a.gif"),
        (PHOTO.convert("CMYK"), "a.jpg"),
        (PHOTO, "a.webp"),
        (PHOTO, "a.TIFF"),
        (PHOTO.convert("RGBA"), "a.png"),
    ],
)
def test_colour_formats(tmp_path, image, name):
    tolerance = 6 if name.endswith((".jpg", ".webp")) else 0
    assert_allclose(saved(tmp_path, image, name)[8::16, 8::16], PIXELS[8::16, 8::16].astype(int), atol=tolerance)


def test_grey_of_any_depth(tmp_path):
    grey = PIXELS[..., 0]
    for values, name in [(grey, "8.png"), (grey.astype(np.uint16) * 257, "16.png"), (np.float32(grey / 255), "f.tiff")]:
        assert_array_equal(saved(tmp_path, Image.fromarray(values), name), np.dstack([grey] * 3))


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert_array_equal(saved(tmp_path, PHOTO.rotate(90, expand=True), "a.png", exif=exif), PIXELS)


def test_transparency_shows_white(tmp_path):
    assert saved(tmp_path, Image.new("RGBA", (1, 1), (255, 0, 0, 51)), "a.png").tolist() == [[[255, 204, 204]]]
    assert saved(tmp_path, Image.new("LA", (1, 1), (0, 0)), "b.png").tolist() == [[[255, 255, 255]]]
    assert saved(tmp_path, Image.new("P", (1, 1), 0), "c.gif", transparency=0).tolist() == [[[255, 255, 255]]]


def test_unreadable_files_are_named(tmp_path):
    whole = jtrace.sample_photo().read_bytes()
    for name, content, cause in [
        ("a.png", b"", "empty"),
        ("b.png", whole[:5000], "truncated"),
        ("c.jpg", b"<html>", "not an image"),
    ]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
            jtrace.read_image(tmp_path / name)
    with pytest.raises(ValueError, match=r"d\.png: No such file"):
        jtrace.read_image(tmp_path / "d.png")


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 16000 10000 255 ")
    with pytest.raises(ValueError, match="limit is 150,000,000"):
        jtrace.read_image(tmp_path / "huge.pgm")


RAMP = np.linspace(0, 1, 24).reshape(4, 6)


def test_a_phones_heic(tmp_path):
    import pillow_heif

    pixels = np.broadcast_to(np.uint8([200, 40, 90]), (32, 48, 3)).copy()
    pillow_heif.from_pillow(Image.fromarray(pixels)).save(tmp_path / "a.HEIC")
    np.testing.assert_allclose(jtrace.read_image(tmp_path / "a.HEIC"), pixels, atol=4)


def test_tiff_tags_say_what_values_mean(tmp_path):
    tifffile.imwrite(tmp_path / "negative.tif", np.uint16(RAMP * 65535), photometric="miniswhite")
    np.testing.assert_allclose(jtrace.read_image(tmp_path / "negative.tif")[..., 0], 255 - RAMP * 255, atol=0.6)

    # No library here packs 12 bits, so the file is one of 8 with its width and depth rewritten.
    bits = np.unpackbits(np.uint16(RAMP * 4095).astype(">u2").view(np.uint8)).reshape(4, 6, 16)[..., 4:]
    tifffile.imwrite(tmp_path / "twelve.tif", np.packbits(bits.reshape(4, -1), 1), photometric="minisblack")
    with tifffile.TiffFile(tmp_path / "twelve.tif", mode="r+") as file:
        file.pages[0].tags["ImageWidth"].overwrite(6)
        file.pages[0].tags["BitsPerSample"].overwrite(12)
    np.testing.assert_allclose(jtrace.read_image(tmp_path / "twelve.tif")[..., 0], RAMP * 255, atol=0.6)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.uint16(RAMP * 4095), "uses at most 12"),
        (np.uint16(np.dstack([RAMP] * 3) * 4095), "uses at most 12"),
        (np.float32(np.dstack([RAMP] * 3)), "floating-point colours"),
        (np.int16(RAMP * 30_000), "signed"),
    ],
)
def test_values_of_unknown_brightness_are_refused_with_the_way_out(values, message, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb" if values.ndim == 3 else "minisblack")
    with pytest.raises(ValueError, match=f"{message}.*[Ss]ave it with"):
        jtrace.read_image(tmp_path / "a.tif")
