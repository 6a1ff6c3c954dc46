"""Images as people have them."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from keras_llm.checkpoints.source import Source
from keras_llm.vision import files
from tiny_vision import CASES, FOLDER, picture

pytestmark = pytest.mark.once
RGB = picture(6, 10)
GREY = RGB[..., :1].repeat(3, axis=-1)


def encoded(image, format="PNG", **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def read(image):
    return np.asarray(files.decoded(files.snapshot(image)))


def processor_of(name):
    source = Source(FOLDER / name)
    return source.vision(source.config()).processor


def test_every_form_of_an_image_is_the_same_image(tmp_path):
    (path := tmp_path / "나의 사진.jpg").write_bytes(png := encoded(RGB))  # whatever its ending
    forms = [path, str(path), png, bytearray(png), Image.open(path), RGB, RGB.tolist()]
    forms += [RGB / 255, RGB.astype("uint16") * 257, np.moveaxis(RGB, -1, 0)]
    forms += [f"data:image/png;base64,{base64.encodebytes(png).decode()}"]
    forms += [encoded(RGB, kind, lossless=True) for kind in ("WEBP", "BMP", "TIFF")]
    for form in forms:
        np.testing.assert_array_equal(read(form), RGB)
    assert len({processor_of("gemma3").prepare(form).digest for form in forms}) == 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_a_photograph(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    stored = read(encoded(RGB, "JPEG"))
    turned = stored.swapaxes(0, 1) if orientation > 4 else stored
    down, across = [(1, 1), (1, -1), (-1, -1), (-1, 1)][(orientation - 1) % 4]
    jpeg = encoded(RGB, "JPEG", exif=exif)
    for form in (jpeg, Image.open(io.BytesIO(jpeg))):
        np.testing.assert_array_equal(read(form), turned[::down, ::across])


def test_what_is_transparent_is_white():
    alpha = np.random.default_rng(0).integers(256, size=(6, 10, 1), dtype="uint8")
    for colours, shown in [(RGB, RGB), (RGB[..., :1], GREY)]:
        blend = shown * (alpha / 255) + 255 * (1 - alpha / 255)
        assert np.abs(read(encoded(np.dstack([colours, alpha]))) - blend).max() <= 1
    paletted = Image.fromarray(np.uint8([[0, 1]]), "P")
    paletted.putpalette([10, 20, 30, 40, 50, 60])
    assert read(encoded(paletted)).tolist() == [[[10, 20, 30], [40, 50, 60]]]
    for kind in ("PNG", "GIF"):
        assert read(encoded(paletted, kind, transparency=1)).tolist() == [[[10, 20, 30], [255] * 3]]


def png_of(width, height, depth, colour_type, rows=b""):
    def chunk(kind, data):
        return struct.pack(f">I4s{len(data)}sI", len(data), kind, data, zlib.crc32(kind + data))

    header = struct.pack(">IIBB3x", width, height, depth, colour_type)
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def test_greys_16_bits_cmyk_and_animations():
    deep = (RGB.astype("uint16") * 257).astype(">u2")
    for colour_type, pixels, shown in [(0, deep[..., 0], GREY), (2, deep, RGB)]:
        rows = b"".join(b"\0" + row.tobytes() for row in pixels)
        np.testing.assert_array_equal(read(png_of(10, 6, 16, colour_type, rows)), shown)
    np.testing.assert_array_equal(read(encoded(RGB[..., 0])), GREY)
    np.testing.assert_array_equal(read(encoded(RGB[..., 0] > 127)), (GREY > 127) * 255)
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    assert np.abs(read(encoded(cyan, "JPEG")) - [0, 255, 255]).max() <= 2
    first, second = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    for kind in ("GIF", "WEBP", "PNG"):
        animation = encoded(first, kind, save_all=True, append_images=[second], lossless=True)
        assert (read(animation) == [255, 0, 0]).all()


@pytest.mark.parametrize("name", CASES)
def test_an_image_may_be_one_pixel_wide(name):
    processor = processor_of(name)
    for size in [(1, 1), (1, 60), (60, 1), (1, 3000), (3000, 1)]:
        image = processor.prepare(np.full((*size, 3), 77, "uint8"))
        tiles = list(image.tiles())
        assert 0 < image.token_count < 100 and all(tile[0, 0, 0] == 77 for tile in tiles)


@pytest.mark.slow
def test_50_megapixels():
    jpeg = encoded(Image.new("L", (8660, 5774), 200), "JPEG")
    for name in ("qwen3_vl", "llama4"):
        assert next(processor_of(name).prepare(jpeg).tiles())[0, 0].tolist() == [200] * 3


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"", "damaged, or is none of JPEG"),
        (b"<svg/>", "damaged, or is none of JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "is none of"),
        (encoded(picture(90, 90), "JPEG")[:-900], "damaged: image file is truncated"),
        (encoded(picture(90, 90))[:-900], "damaged"),
        (png_of(9000, 9000, 8, 0), "9,000 by 9,000 pixels"),
        (png_of(60_000, 60_000, 8, 0), "past the limit of 80,000,000"),
        (png_of(70_000, 1, 8, 0), "65,535 along a side"),
        ("https://example.invalid/a.png", "never fetched"),
        ("data:image/png,abc", "must be a data URL"),
        ("data:image/png;base64,!", "not valid base64"),
        (np.zeros((0, 4, 3)), "4 by 0 pixels"),
        (np.zeros((9, 9, 9)), "height, width, channels"),
        (RGB * 1.0, "from 0 to 1"),
        (np.full((2, 2), np.nan), "from 0 to 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(image, message):
    with pytest.raises(ValueError, match=message):
        processor_of("gemma3").prepare(image)


def test_a_refusal_names_the_file(tmp_path):
    (tmp_path / "cut.png").write_bytes(encoded(RGB)[:40])
    with pytest.raises(ValueError, match=r"cut\.png: .* damaged"):
        processor_of("gemma3").prepare(tmp_path / "cut.png")
    with pytest.raises(FileNotFoundError, match=r"gone\.png"):
        processor_of("gemma3").prepare(tmp_path / "gone.png")
    with pytest.raises(TypeError, match="a path, bytes, a PIL image or an array"):
        processor_of("gemma3").prepare(7)


@pytest.mark.filterwarnings("ignore")  # Pillow's, of damaged metadata
@pytest.mark.parametrize("kind", files.FORMATS)
def test_a_damaged_file_is_read_or_refused(kind):
    (exif := Image.Exif())[0x0112] = 6
    random, whole = np.random.default_rng(0), encoded(picture(16, 16), kind, exif=exif)
    refused = 0
    for _ in range(300):
        damaged = np.frombuffer(whole, "uint8").copy()
        damaged[random.integers(min(len(whole), 300), size=2)] = random.integers(256, size=2)
        try:
            assert files.decoded(damaged.tobytes()).mode == "RGB"
        except ValueError:
            refused += 1
    assert refused
