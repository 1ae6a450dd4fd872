"""HTML and SVG elements. Strings become text nodes, which are escaped when the tree is written."""

from xml.etree.ElementTree import Element

from narrowcast.support.text import printable


def element(tag: str, /, *children: Element | str, **attributes: object) -> Element:
    """Write `class_` for `class`, and `text_anchor` for `text-anchor`."""
    named = {name.rstrip("_").replace("_", "-"): str(value) for name, value in attributes.items()}
    parent = Element(tag, named)
    for child in children:
        if not isinstance(child, str):
            parent.append(child)
        elif len(parent):
            parent[-1].tail = (parent[-1].tail or "") + printable(child)
        else:
            parent.text = (parent.text or "") + printable(child)
    return parent
