"""The HTML report stands alone, and names in it stay text."""

from html.parser import HTMLParser

import numpy as np
from onnx_models import model_of, node

import narrowcast as nc
from narrowcast.analysis.page import write_page

HOSTILE = '</title><script src="x">&amp;\x1b'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_a_failing_model(tmp_path):
    nodes = [node("Mul", "x x", "square", name=HOSTILE), node("Sqrt", "square", "y")]
    model = nc.onnx.load(model_of(nodes, {"x": ("float32", [3])}))
    report = nc.verify(model, {"x": np.float32([888, 1, 0])}, "f16")
    write_page(report, tmp_path / "report.html", HOSTILE)
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert not {"script", "link", "img", "a"} & {tag for tag, _ in page.tags}
    assert not any({"src", "href"} & set(attributes) for _, attributes in page.tags)
    assert r'overflow in Mul at </title><script src="x">&amp;\x1b' in page.text

    lines = [attributes for tag, attributes in page.tags if tag == "line"]
    overflowing, safe = (x for x in lines if x["class"] in ("bad", "good"))
    largest = next(x for x in lines if x["class"] == "limit")
    assert (overflowing["class"], safe["class"]) == ("bad", "good")
    assert float(overflowing["y2"]) < float(largest["y1"]) < float(safe["y2"])
    assert sum(tag == "circle" for tag, _ in page.tags) == 2 * len(report.operations)
