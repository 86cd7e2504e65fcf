"""Image files as a viewer shows them."""

import contextlib
import importlib.resources
import io
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import pillow_heif
from PIL import Image, ImageCms, ImageOps, TiffImagePlugin

Source = str | os.PathLike[str] | IO[bytes]
MOST_PIXELS = 150_000_000
_UNUSED_BITS = 4  # of 16, as when a 12-bit sensor's values are stored unscaled
_SIGNED, _WHITE_IS_ZERO = 2, 0  # values of TIFF's tags

pillow_heif.register_heif_opener()


def sample_photo() -> Path:
    """The bundled photograph of a cat (Stefan van der Walt, CC0).

    Returns:
        Its path.

    Example:
        >>> jtrace.sample_photo().name
        'cat.png'
    """
    return Path(str(importlib.resources.files("jtrace") / "data" / "cat.png"))


def _refuse_dark(brightest: float, bits: int, stored_bits: int) -> None:
    if 0 < brightest < 2 ** (bits - _UNUSED_BITS):
        raise ValueError(
            f"it has {stored_bits} bits a value but uses at most {stored_bits - _UNUSED_BITS}, so it would be almost "
            "black. Scale it to the full range, or save it with 8 bits"
        )


def _to_8_bits(image: Image.Image, tags: Mapping[int, Any]) -> Image.Image:
    """A deep grey image. Pillow's own conversion clips at 255, and ignores the TIFF tags that say what values mean."""
    if tags.get(TiffImagePlugin.SAMPLEFORMAT) == (_SIGNED,) and tags.get(TiffImagePlugin.BITSPERSAMPLE) != (32,):
        raise ValueError("its values are signed, so its brightness is undefined. Save it with unsigned ones")
    values = np.array(image, np.float32)
    bits = min(tags.get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0], 16)
    white = 1 if image.mode == "F" else 2**bits - 1
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values are not between 0 and {white}, so its brightness is undefined")
    if white == 2**16 - 1:
        _refuse_dark(float(values.max()), 16, 16)
    values *= 255 / white
    grey = values.round(out=values).astype(np.uint8)
    return Image.fromarray(
        255 - grey if tags.get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO else grey
    )


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    """`convert` would copy an image that has the mode already, which is gigabytes for the largest."""
    return image if image.mode == mode else image.convert(mode)


def _as_shown(image: Image.Image, colour_profile: bool) -> Image.Image:
    """An open image in RGB: upright, and on white where it is transparent."""
    if image.width * image.height > MOST_PIXELS:
        raise ValueError(f"it has {image.width} x {image.height} pixels, and the limit is {MOST_PIXELS:,}")
    tags = dict(getattr(image, "tag_v2", {}))
    # Pillow keeps the upper 8 bits of 16-bit colours, and only the raw mode of its tiles tells that it will.
    has_deep_colours = image.mode.startswith("RGB") and any(
        ";16" in str(tile.args) for tile in getattr(image, "tile", ())
    )
    ImageOps.exif_transpose(image, in_place=True)
    if has_deep_colours:
        _refuse_dark(np.max(image.getextrema()[:3]), 8, 16)
    profile = image.info.get("icc_profile") if colour_profile or image.mode == "CMYK" else None
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image, tags)
    opacity = None
    if image.has_transparency_data:
        image = _in_mode(image, "RGBA")
        opacity = image.getchannel("A")
    if profile:
        image = _to_srgb(image if image.mode == "CMYK" else _in_mode(image, "RGB"), profile)
    if opacity is None:
        return _in_mode(image, "RGB")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=opacity)
    return page


def _to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    try:
        converted = ImageCms.profileToProfile(
            image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    except ImageCms.PyCMSError:  # viewers too ignore a profile that is damaged or is for another colour space
        return image
    return converted or image


def _why_unknown(source: Source) -> str:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(source, "rb")) if isinstance(source, str | os.PathLike) else source
        file.seek(0)
        start = file.read(4)
    if start in TiffImagePlugin.PREFIXES:
        return (
            "a damaged TIFF, or one of floating-point colours or many bands. Save it with 8 or 16 bits, as grey or RGB"
        )
    return "not an image in a known format" if start else "the file is empty"


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[Image.Image]:
    """The image, with every fault in opening or reading it as a ValueError that names the file."""
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", "The image")
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(source) as image,
        ):
            yield image
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"{name}: {_why_unknown(source)}") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise ValueError(f"{name}: {getattr(error, 'strerror', None) or error}") from error


def pixel_count(source: Source) -> int:
    """From the file's header alone."""
    with _opened(source) as image:
        return image.width * image.height


def read_image(source: Source, *, colour_profile: bool = False) -> np.ndarray:
    """Reads an image file as a viewer shows it: upright by its EXIF tag, and on white where transparent.

    Args:
        source: A path or a binary file.
        colour_profile: Converts an RGB file's embedded profile to sRGB. Off by default, since classifiers
            are trained and scored on the stored values.

    Returns:
        (H, W, 3) uint8 pixels.

    Raises:
        ValueError: The file is missing, empty, cut short, too large, or no image. The message names it.

    Example:
        >>> jtrace.read_image(jtrace.sample_photo()).shape
        (300, 451, 3)
    """
    with _opened(source) as image:
        shown = _as_shown(image, colour_profile)
    del image  # its pixels go before the next copy is made
    return np.asarray(shown)
