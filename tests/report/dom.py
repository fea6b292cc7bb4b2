"""A page as an ElementTree, for tests to query."""

from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()
        self.handle_data = self.tree.data
        self.handle_endtag = self.tree.end

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))
        if tag == "meta":
            self.tree.end(tag)


def parse(html):
    parser = _Parser()
    parser.feed(html)
    return parser.tree.close()


def texts(page, path):
    return [" ".join(" ".join(found.itertext()).split()) for found in page.iterfind(path)]


def points(page, metric, shape="polyline"):
    """Each run's (x, y) pixels in a chart. Up is a smaller y."""
    found = page.iterfind(f".//figure[@data-metric='{metric}']//{shape}")
    return [[tuple(map(float, xy.split(","))) for xy in f.get("points").split()] for f in found]
