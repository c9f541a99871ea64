"""Self-contained HTML pages: autoescaped templates with embedded images and no scripts."""

import base64
import io
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray
from PIL import Image

from nbrf_jax.data.images import open_image
from nbrf_jax.data.messages import format_count
from nbrf_jax.data.preprocessing import Preprocessing
from nbrf_jax.errors import InputError
from nbrf_jax.files import write_atomically
from nbrf_jax.reporting.manifest import parse_row_index
from nbrf_jax.reporting.tables import truncate_text

THUMBNAIL_SIZE = 120
# Starts the style sheet in `gallery.html`, and identifies a page that may be overwritten.
REPORT_SIGNATURE = '<style id="nbrf">'


class Tile(NamedTuple):
    """One example in a gallery."""

    name: str  # a file path, or `source[row]`
    caption: Sequence[str]  # lines of text
    jpeg: bytes | None = None


Card = Sequence[Tile]  # an example, followed by the examples to compare it with


def write_page(path: Path, template_name: str, **context: Any) -> None:
    """Render a template to a file atomically.

    Args:
        path: the output file.
        template_name: a file name in `templates`.
        **context: the template's variables, including `title`. Strings are escaped.
    """
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nbrf_jax.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["thumbnail_size"] = THUMBNAIL_SIZE
    environment.filters.update(
        base64=lambda content: base64.b64encode(content).decode(),
        basename=lambda name: Path(name).name,
        format_count=format_count,
        thousands="{:,}".format,
        truncate_text=truncate_text,
    )
    page = environment.get_template(template_name).render(context)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(page.encode(errors="replace"))  # file names may hold surrogates


def check_replaceable(path: Path, signature: str = REPORT_SIGNATURE) -> None:
    """Raise `InputError` if `path` exists and is not a file with `signature` near its start."""
    if path.is_file():
        with path.open("rb") as file:
            if signature.encode() in file.read(8192):
                return
    if path.exists():
        raise InputError(f"{path} exists and is not from a report; choose another report path")


def load_thumbnails(
    cards: Sequence[Card], preprocessing: Preprocessing, sources: Mapping[str, ndarray]
) -> list[Card]:
    """Fill in each tile's `jpeg`, which stays None for feature vectors and unreadable files.

    Args:
        cards: the tiles to load.
        preprocessing: converts array rows to images.
        sources: by source name, the inputs [count, ...] that `source[row]` refers to.
    """

    def open_example(name: str) -> Image.Image | None:
        item: Any = Path(name)
        for source, inputs in sources.items():
            if (row := parse_row_index(source, name)) is not None and row < len(inputs):
                if inputs.dtype != object:
                    return _convert_to_image(preprocessing(inputs[row : row + 1])[0])
                item = inputs[row]
        exists = isinstance(item, Image.Image) or Path(item).is_file()
        return open_image(item, THUMBNAIL_SIZE, use_draft_decoding=True) if exists else None

    def encode_thumbnail(name: str) -> bytes | None:
        try:
            image = open_example(name) if len(preprocessing.shape) == 3 else None
        except InputError:
            image = None
        if image is None:
            return None
        image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR)
        image.save(buffer := io.BytesIO(), "jpeg", quality=80)
        return buffer.getvalue()

    names = list({tile.name for card in cards for tile in card})
    with ThreadPoolExecutor(4) as pool:
        thumbnails = dict(zip(names, pool.map(encode_thumbnail, names), strict=True))
    return [[tile._replace(jpeg=thumbnails[tile.name]) for tile in card] for card in cards]


def _convert_to_image(pixels: ndarray) -> Image.Image:
    """Convert `pixels` [height, width, channels], rescaling any type other than uint8."""
    if pixels.dtype != np.uint8:
        low, high = min(pixels.min(), 0), max(pixels.max(), 1e-9)
        pixels = (pixels - low) * (255 / (high - low))
    return Image.fromarray((pixels if pixels.shape[2] == 3 else pixels.mean(2)).astype(np.uint8))
