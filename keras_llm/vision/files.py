"""Reads an image in any of the forms that users have, as upright RGB."""

import base64
import io
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

MAX_BYTES, MAX_PIXELS, MAX_SIDE = 2**28, 80_000_000, 2**16 - 1
# Pillow knows more, but opens some of those by running other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


def snapshot(image: Any) -> bytes | Image.Image:
    """Snapshot an image: the encoded bytes of a file or a data URL, or else RGB pixels."""
    if isinstance(image, str) and image[:5].lower() == "data:":
        return from_data_url(image)
    if isinstance(image, str) and image.lower().startswith(("http://", "https://")):
        raise ValueError(f"{image:.80} is an address, which is never fetched. Give the file.")
    if isinstance(image, str | os.PathLike):
        with Path(image).expanduser().open("rb") as file:
            return file.read(MAX_BYTES + 1)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    return as_rgb(image if isinstance(image, Image.Image) else _from_array(image))


def from_data_url(url: str) -> bytes:
    header, _, encoded = url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise ValueError("An image's URL must be a data URL: data:image/png;base64,...")
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError as error:
        raise ValueError(f"The data URL is not valid base64: {error}.") from error


def decoded(content: bytes | Image.Image) -> Image.Image:
    """Decode to upright RGB. An animation gives its first frame."""
    if isinstance(content, Image.Image):
        return content
    if len(content) > MAX_BYTES:
        raise ValueError(f"The image's file is larger than the limit of {MAX_BYTES >> 20} MiB.")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content), formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise ValueError(f"The image is past the limit of {MAX_PIXELS:,} pixels.") from error
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"The file is damaged, or is none of {', '.join(FORMATS)}.") from error
    return as_rgb(image)


def as_rgb(image: Image.Image) -> Image.Image:
    """Turned as its EXIF says, and over white where it is transparent, as in transformers."""
    _check_size(*image.size)
    try:
        image = ImageOps.exif_transpose(image)  # which decodes it
    except (OSError, RuntimeError, SyntaxError, ValueError) as error:
        raise ValueError(f"The image is damaged: {error}") from error
    if image.mode[0] in "IF":  # Pillow would cut such greys off at 255
        grey, key = np.asarray(image), image.info.get("transparency")
        grey = grey.clip(0, 2**16 - 1).astype("uint16") if image.mode[0] == "I" else grey
        image = _from_array(grey if key is None else np.where(grey == key, 2**16 - 1, grey))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _from_array(given: Any) -> Image.Image:
    array = np.asarray(given)
    if array.dtype.kind not in "biuf" or array.ndim not in (2, 3):
        raise TypeError(f"An image is a path, bytes, a PIL image or an array, not {given!r:.60}.")
    if array.ndim == 3 and array.shape[2] > 4 >= array.shape[0]:
        array = np.moveaxis(array, 0, -1)
    if array.ndim == 3 and array.shape[2] not in (1, 2, 3, 4):
        raise ValueError(f"The array is {array.shape}, but an image is [height, width, channels].")
    _check_size(*array.shape[1::-1])
    white = 1 if array.dtype.kind in "bf" else 2**16 - 1 if array.dtype == "uint16" else 255
    if not 0 <= array.min() <= array.max() <= white:
        raise ValueError(f"An image in {array.dtype} needs values from 0 to {white}.")
    if white != 255:
        array = np.rint(array * np.float32(255 / white))
    is_grey = array.shape[2:] == (1,)
    return Image.fromarray((array[..., 0] if is_grey else array).astype("uint8"))


def _check_size(width: int, height: int) -> None:
    if not (0 < width * height <= MAX_PIXELS and max(width, height) <= MAX_SIDE):
        raise ValueError(
            f"The image is {width:,} by {height:,} pixels. It may have from 1 to {MAX_PIXELS:,}, "
            f"and {MAX_SIDE:,} along a side."
        )
