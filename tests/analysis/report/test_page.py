"""The HTML report stands alone, and names in it stay text."""

from html.parser import HTMLParser

import numpy as np
from onnx_models import model_of, node

import narrowcast as nc
from narrowcast.analysis.report.page import write_page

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

    assert page.text.index("FAIL in float16") < page.text.index("overflow in Mul")

    last_chart = max(at for at, (tag, _) in enumerate(page.tags) if tag == "svg")
    marks = [x for tag, x in page.tags[last_chart:] if tag == "circle" or x.get("class") == "limit"]
    largest, overflowing, safe = marks
    assert (overflowing["class"], safe["class"]) == ("bad", "good")
    assert float(safe["cx"]) < float(largest["x1"]) < float(overflowing["cx"])


def test_layers_are_the_models_own_and_masks_are_left_out(tmp_path):
    nodes = [node("Mul", "hidden fill", "mask", name="/mask/Mul")]
    for at in range(3):
        path = f"/encoder/layer.{at}"
        nodes += [
            node("Add", f"x{at} mask", f"masked{at}", name=f"{path}/attention/Add"),
            node("Softmax", f"masked{at}", f"x{at + 1}", name=f"{path}/attention/softmax/Softmax"),
        ]
    inputs = {"x0": ("float32", [2, 4]), "hidden": ("float32", [4])}
    model = nc.onnx.load(model_of(nodes, inputs, ["x3"], {"fill": np.float32(-1e9)}))
    report = nc.verify(model, {"x0": np.eye(2, 4), "hidden": [0.0, 0, 0, 1]}, "f16")
    write_page(report, tmp_path / "report.html", "model")
    page = Page((tmp_path / "report.html").read_text("utf-8"))
    assert [page.text.count(f"encoder/layer.{at}Softmax at") for at in range(3)] == [2] * 3
    assert "Left out: 4 operations that only a mask makes large" in page.text
    assert not any(tag == "circle" and x["class"] == "bad" for tag, x in page.tags)
