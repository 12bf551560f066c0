"""The weights of a sample, from made-up SCAN replies."""

import pytest

from keysweep.client.cursors import Cursors
from keysweep.sources.random_pages import _RandomPagesReader

CURSORS = Cursors(by_slot=False)


def test_a_tiny_page_that_happens_to_be_dense_does_not_skew_the_sample():
    reader = _RandomPagesReader(CURSORS, node_keys=100_000, size=10_000)

    def page(prefix, count, span):
        ((_, start, *_),) = reader.request(count)
        end = CURSORS.at(CURSORS.fraction(start) + span)
        reader.accept([[b"%d" % end, [b"%b:%d:%d" % (prefix, start, n) for n in range(count)]]])

    for _ in range(20):
        page(b"usual", 150, span=150 / 100_000)
    page(b"lucky", 2, span=0.2 / 100_000)
    usual = sum(weight for key, weight in reader.weights().items() if key.startswith(b"usual"))
    assert usual == pytest.approx(100_000, rel=0.02)
