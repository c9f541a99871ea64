"""Detection of image file formats, and opening of image files without decoding them."""

import io
import re
from contextlib import suppress
from pathlib import Path

from PIL import ExifTags, Image, ImageFile, ImageSequence, UnidentifiedImageError

from nbrf_jax.errors import InputError

# Suffixes by Pillow format name. These formats are also detected by their magic bytes.
_SIGNATURE_FORMATS = {
    "JPEG": "jpg jpeg jpe jfif jif mpo",
    "PNG": "png apng",
    "WEBP": "webp",
    "BMP": "bmp",
    "GIF": "gif",
    "TIFF": "tif tiff",
    "PPM": "ppm pgm pbm pnm pfm",
    "AVIF": "avif avifs",
    "JPEG2000": "jp2 j2k j2c jpc jpf jpx",
    "PSD": "psd",
    "QOI": "qoi",
    "DDS": "dds",
    "SUN": "ras",
}
# The magic bytes of these formats also occur in other files, so detection requires the suffix.
_SUFFIX_ONLY_FORMATS = {
    name: name.lower() for name in ("TGA", "ICO", "CUR", "ICNS", "PCX", "DIB", "SGI", "XBM", "XPM")
}
# Suffixes by description. Pillow would decode a camera raw file's embedded thumbnail instead.
_UNSUPPORTED_FORMATS = {
    "a camera raw file": "3fr arw cr2 cr3 crw dng erf iiq kdc mrw nef nrw orf pef raf raw rw2 "
    "sr2 srw x3f",
    "a DICOM file": "dcm dicom",
    "a vector drawing": "svg svgz eps wmf emf",
    "a JPEG XL file": "jxl",
    "a JPEG XR file": "jxr wdp",
    "a high dynamic range file": "exr hdr",
    "an image editor project": "xcf psb kra",
    "a scientific instrument file": "fits nii nrrd mha czi nd2 lif dm3 dm4",
}
_FORMAT_BY_SUFFIX, _UNSUPPORTED_BY_SUFFIX = (
    {f".{suffix}": name for name, suffixes in formats.items() for suffix in suffixes.split()}
    for formats in (_SIGNATURE_FORMATS | _SUFFIX_ONLY_FORMATS, _UNSUPPORTED_FORMATS)
)
IMAGE_SUFFIXES = {*_FORMAT_BY_SUFFIX, *_UNSUPPORTED_BY_SUFFIX, ".heic", ".heif", ".hif"}

# Magic bytes, by canonical suffix, of files that Pillow may fail to identify.
_FALLBACK_SIGNATURES = {
    ".jpg": rb"\xff\xd8\xff",
    ".heic": rb".{4}ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    ".dcm": rb".{128}DICM",
    ".jxl": rb"\xff\x0a|\0\0\0\x0cJXL ",
}
_SIGNATURE_BYTE_COUNT = 132
# Pillow rejects a JPEG with a corrupt EXIF resolution, unless a JFIF segment provides one first.
# This segment is truncated so that libjpeg ignores it; a complete one would imply YCbCr.
_JFIF_RESOLUTION_SEGMENT = b"\xff\xe0\0\x0eJFIF\0\1\1\1\0\x48\0\x48"
# Deflate compresses by about 1,000:1 at most, so shorter chunks are within Pillow's 1 MB limit.
_MAX_TEXT_CHUNK_BYTES = 1000
_PREVIEW_OR_MASK_FLAGS = 0b101  # in the TIFF tag NewSubfileType


def is_image_file(path: Path) -> bool:
    """Return whether `path` has the suffix or magic bytes of an image, supported or not."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    try:
        if not path.is_file():
            return False
        with open_image_file(path):
            return True
    except (InputError, Image.DecompressionBombError):
        return True
    except Exception as error:  # Pillow's plugins raise many exception types on other formats
        return is_text_limit_error(error)


def open_image_file(file: Path | bytes) -> ImageFile.ImageFile:
    """Open an image lazily, parsing only its header.

    Args:
        file: The path or the content of an image file.

    Raises:
        InputError: If the format is unsupported. The caller prefixes the file name.
        UnidentifiedImageError: If the file is not an image.
    """
    if isinstance(file, bytes):
        return Image.open(io.BytesIO(file), formats=tuple(_SIGNATURE_FORMATS))
    suffix = file.suffix.lower()
    if suffix not in _UNSUPPORTED_BY_SUFFIX:
        # With the most likely format first, Pillow does not import its other plugins.
        formats = (_FORMAT_BY_SUFFIX.get(suffix, "JPEG"), *_SIGNATURE_FORMATS)
        try:
            return Image.open(file, formats=formats)
        except UnidentifiedImageError:
            if not (suffix := _detect_suffix(file)):
                raise
    if suffix == ".jpg":
        content = file.read_bytes()
        return open_image_file(content[:2] + _JFIF_RESOLUTION_SEGMENT + content[2:])
    if description := _UNSUPPORTED_BY_SUFFIX.get(suffix):
        raise InputError(f"is {description}, which cannot be read; export it as PNG, TIFF or JPEG")
    try:
        # Registering the plugin would change `Image.open` for the whole process.
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise InputError(
            "is a HEIC file; install its decoder (pip install pillow-heif), or export it as JPEG"
        ) from error
    return HeifImageFile(file)


def check_single_page(image: Image.Image) -> None:
    """Raise `InputError` if `image` is a multi-page TIFF, ignoring previews and masks."""
    if image.format != "TIFF" or not getattr(image, "is_animated", False):
        return
    width, page_count = image.width, 0
    with suppress(Exception):  # a later page that Pillow cannot open is not counted
        for page in ImageSequence.Iterator(image):
            flags = page.getexif().get(ExifTags.Base.NewSubfileType, 0)
            page_count += not flags & _PREVIEW_OR_MASK_FLAGS and 2 * page.width > width
            if page_count > 1:
                break
    if page_count > 1:
        raise InputError("has multiple pages; save each page as a separate file")
    image.seek(0)


def is_text_limit_error(error: Exception) -> bool:
    """Return whether `error` reports a PNG over Pillow's limit for text metadata."""
    return isinstance(error, ValueError) and "MAX_TEXT" in str(error)


def strip_long_text_chunks(png: bytes) -> bytes:
    """Return the PNG content `png` without its long text chunks, such as an edit history."""
    chunks, start = [png[:8]], 8
    while start < len(png):
        length, chunk_type = int.from_bytes(png[start : start + 4]), png[start + 4 : start + 8]
        end = start + 12 + length
        if chunk_type not in (b"tEXt", b"zTXt", b"iTXt") or length <= _MAX_TEXT_CHUNK_BYTES:
            chunks.append(png[start:end])
        start = end
    return b"".join(chunks)


def _detect_suffix(path: Path) -> str:
    """Return the key of `_FALLBACK_SIGNATURES` that matches the file, or an empty string."""
    if not path.is_file():  # a pipe cannot be read twice
        return ""
    with path.open("rb") as file:
        header = file.read(_SIGNATURE_BYTE_COUNT)
    for suffix, signature in _FALLBACK_SIGNATURES.items():
        if re.match(signature, header, re.DOTALL):
            return suffix
    return ""
