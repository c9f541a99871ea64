"""Decoding of image files and Pillow images."""

import io
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from nbrf_jax import InputError
from nbrf_jax.data.image_formats import is_image_file
from nbrf_jax.data.images import open_image, read_images
from nbrf_jax.data.preprocessing import Preprocessing

COLORS = np.uint8(
    [[[250, 10, 10], [10, 250, 10], [10, 10, 250]], [[0, 0, 0], [128, 128, 128], [255, 255, 0]]]
)
PIXELS = COLORS.repeat(16, 0).repeat(16, 1)
RAMP = np.arange(256, dtype=np.uint8).reshape(8, 32)


def decode_rgb(path):
    return np.asarray(open_image(path).convert("RGB")).astype(int)


def encode_png(width, height, bit_depth, color_type, rows, transparent=b""):
    def encode_chunk(name, content):
        return (
            struct.pack(">I", len(content))
            + name
            + content
            + struct.pack(">I", zlib.crc32(name + content))
        )

    header = encode_chunk(
        b"IHDR", struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, 0)
    )
    transparency = encode_chunk(b"tRNS", transparent) if transparent else b""
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + transparency
        + encode_chunk(b"IDAT", zlib.compress(rows))
        + encode_chunk(b"IEND", b"")
    )


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("a.png", "P"),
        ("a.PNG", "RGBA"),
        ("a.JPG", "RGB"),
        ("a.jpeg", "CMYK"),
        ("ü 花.webp", "RGB"),
        ("a.gif", "P"),
        ("a.tif", "CMYK"),
        ("a.bmp", "RGB"),
        *(
            (f"a.{suffix}", "RGB")
            for suffix in ("jp2", "tga", "pcx", "qoi", "sgi", "dds", "jfif", "pnm")
        ),
    ],
)
def test_open_image_decodes_supported_formats(name, mode):
    options = {} if name.endswith(".tif") else {"quality": 95}
    Image.fromarray(PIXELS).convert(mode, palette=Image.Palette.ADAPTIVE).save(name, **options)
    assert abs(decode_rgb(name)[8::16, 8::16] - COLORS).max() <= 4


@pytest.mark.parametrize(
    ("orientation", "transform"),
    list(
        enumerate(
            [
                np.asarray,
                np.fliplr,
                lambda pixels: np.rot90(pixels, 2),
                np.flipud,
                lambda pixels: pixels.swapaxes(0, 1),
                np.rot90,
                lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
                lambda pixels: np.rot90(pixels, -1),
            ],
            1,
        )
    ),
)
def test_open_image_applies_exif_orientation(orientation, transform):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(transform(PIXELS)).save("a.jpg", exif=exif, quality=95)
    assert abs(decode_rgb("a.jpg")[8::16, 8::16] - COLORS).max() <= 4


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (encode_png(2, 1, 16, 0, b"\0\x80\x80\x01\x01"), [128, 1]),
        (encode_png(2, 1, 16, 0, b"\0\x80\x80\x01\x01", b"\x01\x01"), [128, 255]),
        (encode_png(2, 1, 4, 0, b"\0\x35", b"\0\x05"), [51, 255]),
        (
            encode_png(2, 1, 16, 2, b"\0" + b"\x40\x10" * 3 + b"\x10\x40" * 3, b"\x10\x40" * 3),
            [64, 255],
        ),
        (encode_png(2, 1, 8, 4, b"\0\0\xff\0\x80"), [0, 127]),
    ],
    ids=["16 bits", "16-bit key", "4-bit key", "48-bit key", "alpha"],
)
def test_open_image_converts_bit_depth_and_transparency(content, expected):
    Path("a.png").write_bytes(content)
    assert decode_rgb("a.png")[0, :, 0].tolist() == expected


def make_red_blue_swap_profile():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"tXYZ").replace(b"bXYZ", b"rXYZ").replace(b"tXYZ", b"bXYZ")


def test_open_image_applies_icc_profile():
    Image.fromarray(PIXELS).save("a.png", icc_profile=make_red_blue_swap_profile())
    assert abs(decode_rgb("a.png") - PIXELS[..., ::-1]).max() <= 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a readable image"),
        (encode_png(64, 64, 8, 0, b"\0" * 99)[:50], "cannot be read"),
        (encode_png(13_000, 13_000, 8, 0, b""), "over the limit"),
        (encode_png(2**20, 2**20, 8, 0, b""), "over the limit"),
    ],
    ids=range(4),
)
@pytest.mark.filterwarnings("ignore:Image size")
def test_open_image_error_names_unreadable_file(content, message):
    Path("bad.png").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.png .*{message}"):
        open_image("bad.png")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.NEF", b"II*\0", "raw file.*export"),
        ("a.svg", b"<svg/>", "vector drawing.*export"),
        ("IM0001", bytes(128) + b"DICM", "DICOM.*export"),
        ("a.jpg", b"\0\0\0\x18ftypheic", r"HEIC.*pip install pillow-heif"),
    ],
)
def test_unsupported_format_is_detected_and_reported(name, content, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    Path(name).write_bytes(content)
    assert is_image_file(Path(name))
    with pytest.raises(InputError, match=f"{name} is .*{message}"):
        open_image(name)


@pytest.mark.parametrize("content", [b"", b"P1 was late", b"\0\0\1\0" * 9, b"\0\0\2" + b"\1" * 40])
def test_is_image_file_rejects_other_content(content):
    Path("notes").write_bytes(content)
    assert not is_image_file(Path("notes"))


def test_heic_is_decoded_upright_with_any_suffix():
    import pillow_heif

    exif = Image.Exif()
    exif[0x0112] = 6
    heif_file = pillow_heif.from_pillow(Image.fromarray(np.rot90(PIXELS)))
    heif_file.save("a.heic", exif=exif.tobytes(), quality=95)
    Path("photo").write_bytes(Path("a.heic").read_bytes())
    assert is_image_file(Path("photo")) and "HEIF" not in Image.OPEN
    for name in ("a.heic", "photo"):
        assert abs(decode_rgb(name)[8::16, 8::16] - COLORS).max() <= 6


def test_multi_page_tiff_is_rejected_but_previews_and_animations_are_read():
    first, other = Image.fromarray(PIXELS), Image.fromarray(PIXELS[::-1])
    first.save("pages.tif", append_images=[other.reduce(4), other])
    with pytest.raises(InputError, match=r"pages\.tif has multiple pages"):
        open_image("pages.tif")
    with Image.open("pages.tif") as pages:
        assert np.array_equal(decode_rgb(pages), PIXELS)
        pages.seek(2)
        assert np.array_equal(decode_rgb(pages), PIXELS[::-1])
    first.save("a.tif", append_images=[other.reduce(4)])
    for name in ("a.gif", "a.mpo"):
        first.save(name, save_all=True, append_images=[other], quality=95)
    for name in ("a.tif", "a.gif", "a.mpo"):
        assert abs(decode_rgb(name)[8::16, 8::16] - COLORS).max() <= 4


@pytest.mark.parametrize(
    ("black", "white", "dtype"),
    [
        *((0, 2**bits - 1, np.uint16) for bits in (8, 10, 12, 14, 16)),
        (29_000, 31_000, np.uint16),
        (-1024, 3000, np.int32),
        (0, 2**24, np.int32),
        *((0, white, np.float32) for white in (0.01, 1, 7.5, 255, 4095)),
        (-1, 1, np.float32),
    ],
)
def test_high_bit_depth_grayscale_keeps_contrast(black, white, dtype):
    Image.fromarray((black + RAMP / 255 * (white - black)).astype(dtype)).save("a.tif")
    assert abs(decode_rgb("a.tif")[..., 0] - RAMP).max() <= 1


@pytest.mark.parametrize("multiplier", [np.uint16(257), np.float32(1 / 255), np.int32(1)])
def test_upconverted_8_bit_image_is_not_contrast_stretched(multiplier):
    low_contrast = 20 + RAMP // 6
    assert np.array_equal(
        decode_rgb(Image.fromarray(low_contrast * multiplier))[..., 0], low_contrast
    )


def test_hot_and_nan_pixels_do_not_affect_scale():
    ramps = np.tile(RAMP, (10, 10))
    for outlier, values in ((65535, ramps * np.uint16(16)), (np.nan, ramps / np.float32(255))):
        values[0, 0] = outlier
        assert abs(decode_rgb(Image.fromarray(values))[1:, :, 0] - ramps[1:]).max() <= 1


def test_12_bit_color_keeps_contrast():
    rows = np.rint(PIXELS / 255 * 4095).astype(">u2")
    Path("a.png").write_bytes(
        encode_png(48, 32, 16, 2, b"".join(b"\0" + row.tobytes() for row in rows))
    )
    assert np.array_equal(decode_rgb("a.png"), PIXELS)
    for compression, strip in ((1, rows.tobytes()), (8, zlib.compress(rows.tobytes()))):
        tags = {256: 48, 257: 32, 258: 16, 259: compression, 262: 2, 273: 8, 277: 3}
        entries = [struct.pack(">HHIHxx", tag, 3, 1, value) for tag, value in tags.items()]
        entries.append(struct.pack(">HHII", 279, 4, 1, len(strip)))
        header = b"MM\0*" + struct.pack(">I", 8 + len(strip))
        Path("a.tif").write_bytes(header + strip + b"\0\x08" + b"".join(entries) + bytes(4))
        assert np.array_equal(decode_rgb("a.tif"), PIXELS)


def test_high_bit_depth_white_is_zero_tiff_is_inverted():
    Image.fromarray(~RAMP * np.uint16(257)).save("a.tif", tiffinfo={262: 0})
    with Image.open("a.tif") as image:
        image.load()
        assert np.array_equal(decode_rgb("a.tif")[..., 0], RAMP)
        assert np.array_equal(decode_rgb(image)[..., 0], RAMP)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("foreground", "background"), [(255, 0), (220, 0), (128, 255), (0, 255)])
def test_transparent_background_contrasts_with_content(mode, foreground, background):
    strokes = np.eye(8, dtype=bool)
    drawing = np.dstack([np.full((8, 8, 3), foreground, np.uint8), strokes * np.uint8(255)])
    Image.fromarray(drawing).convert(mode).save("a.png")
    assert np.array_equal(decode_rgb("a.png")[..., 0], np.where(strokes, foreground, background))


def test_white_document_is_composited_onto_white():
    page = np.full((20, 20, 4), 255, np.uint8)
    page[9, :, :3] = page[0, 0] = 0
    assert decode_rgb(Image.fromarray(page))[0, 0, 0] == 255


def test_png_with_long_text_chunk_is_decoded():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("log", "".join(map(str, range(400_000))), zip=True)
    Image.fromarray(PIXELS).save("a", "PNG", pnginfo=text)
    assert is_image_file(Path("a")) and np.array_equal(decode_rgb("a"), PIXELS)


@pytest.mark.filterwarnings("ignore::UserWarning")
@example(282, 5, 1, b"\0\0\0\1", "JPEG")
@given(
    st.sampled_from([282, 283, 296, 306, 34665, 34853]),
    st.integers(0, 13),
    st.integers(0, 4),
    st.binary(min_size=4, max_size=4),
    st.sampled_from(["JPEG", "PNG", "WEBP"]),
)
def test_invalid_exif_value_is_ignored(tag, tag_type, count, value, image_format):
    entries = struct.pack("<HHIIHHI4s", 274, 3, 1, 6, tag, tag_type, count, value)
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + entries + bytes(4)
    Image.fromarray(np.rot90(PIXELS)).save("odd", image_format, exif=exif, quality=95)
    assert abs(decode_rgb("odd")[8::16, 8::16] - COLORS).max() <= 4


def write_photo(name, orientation=6):
    """Write a smooth 640x480 image with an EXIF orientation and an ICC profile."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.fromarray(COLORS).resize((640, 480), Image.Resampling.BICUBIC)
    image.save(name, exif=exif, icc_profile=make_red_blue_swap_profile())


@pytest.mark.parametrize("use_draft_decoding", [False, True])
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_pillow_image_matches_its_file_and_is_not_modified(name, use_draft_decoding):
    write_photo(name)
    with Image.open(name) as opened, Image.open(name) as loaded, Image.open(name) as reference:
        loaded.load(), reference.load()
        images, errors = read_images(
            [name, opened, opened, loaded], (30, 40, 3), use_draft_decoding
        )
        assert not errors and (images[:3] == images[0]).all()
        assert abs(images[3].astype(int) - images[0]).mean() <= (2 if name == "a.jpg" else 0)
        assert opened == loaded == reference and opened.getexif() == reference.getexif()


@pytest.mark.parametrize("mode", Image.MODES)
def test_open_image_converts_every_pillow_mode(mode):
    gray = Image.fromarray(np.uint8([[0, 255], [255, 0]]))
    if mode.startswith("I;16"):
        image = Image.frombytes(mode, (2, 2), np.repeat(gray, 2).tobytes())
    else:
        image = gray.convert("LA" if mode == "La" else "RGB").convert(mode)
    assert abs(decode_rgb(image)[..., 0] - gray).max() <= 2
    assert open_image(image) is not image


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("orientation", [1, 3, 5, 8])
def test_read_images_matches_pillow_and_draft_decoding_is_close(orientation, channels):
    """Stored models contain hashes of the decoded bytes, which must therefore not change."""
    write_photo("a.jpg", orientation)
    with Image.open("a.jpg") as image:
        image.draft(None, (80, 80))
        profiles = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
        expected = ImageCms.profileToProfile(ImageOps.exif_transpose(image), *profiles)
    expected = expected.convert("RGB" if channels == 3 else "L").resize((40, 30))
    exact, draft = (read_images(["a.jpg"], (30, 40, channels), flag)[0] for flag in (False, True))
    assert exact.tobytes() == expected.tobytes()
    assert abs(draft.astype(int) - exact).mean() < 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "gif", "webp", "jp2", "ico", "qoi", "dds"])
def test_read_images_reports_corrupt_files_and_continues(suffix):
    Image.fromarray(PIXELS).save(valid_name := f"good.{suffix}")
    content, rng = np.fromfile(valid_name, np.uint8), np.random.default_rng(0)
    names = [f"{index}.{suffix}" for index in range(20)]
    for index, name in enumerate(names):
        corrupted = content[: len(content) * index // 10].copy()
        corrupted[rng.integers(0, 99, 2) % len(corrupted) if index > 9 else []] ^= 3
        corrupted.tofile(name)
    closed = Image.open(valid_name)
    closed.close()
    invalid_sources = ["missing.png", "nul\0.png", ".", closed, Image.new("L", (0, 0))]
    images, errors = read_images([*invalid_sources, *names, valid_name], (8, 8, 3))
    assert set(range(7)) <= set(errors) and images[-1].any() and not images[list(errors)].any()
    assert all(names[index - 5] in str(errors[index]) for index in errors if index >= 5)


@pytest.mark.parametrize("shape", [(3, 40, 40), (10, 784), (2, 3, 40, 3)])
def test_preprocessing_rejects_ambiguous_array_layout(shape):
    with pytest.raises(InputError, match="ambiguous"):
        Preprocessing((32, 32, 3), allow_resize=True)(np.zeros(shape, np.uint8))
