"""Parsing of the HTML reports and CSV output."""

import base64
import csv
import io
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
from PIL import Image

ALLOWED_TAGS = {
    *("html", "head", "meta", "link", "title", "style", "body", "h1", "h2", "p", "ul", "li", "div"),
    *("table", "thead", "tr", "th", "td", "figure", "figcaption", "img", "details", "summary"),
}


class ParsedPage(HTMLParser):
    """An HTML file, which must contain no scripts and no external references.

    Attributes:
        texts: the text nodes.
        cards: by heading, the gallery cards, each a list of (name, pixels or None).
        charts: the pixels of each embedded figure.
    """

    def __init__(self, path):
        super().__init__()
        self.texts, self.cards, self.charts, self._heading = [], {}, [], None
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        assert tag in ALLOWED_TAGS and not any(name.startswith("on") for name in attrs)
        assert all(attrs[name].startswith("data:") for name in attrs.keys() & {"src", "href"})
        cards = self.cards.setdefault(self._heading, [])
        if attrs.get("class") == "card":
            cards.append([])
        elif tag == "figure":
            cards[-1].append((attrs["title"], None))
        elif tag == "img":
            content = base64.b64decode(attrs["src"].partition(",")[2])
            pixels = np.asarray(Image.open(io.BytesIO(content)))
            if attrs.get("class") == "chart":
                self.charts.append(pixels)
            else:
                cards[-1][-1] = (cards[-1][-1][0], pixels)

    def handle_data(self, data):
        if data.strip():
            self.texts.append(data)
            self._heading = data if self.lasttag == "h2" else self._heading


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))
