"""The example of a new action works as it stands, and is safe by default."""

import re
from pathlib import Path

import pytest

from keysweep import RefusedError, Selection


@pytest.fixture
def touch():
    page = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], defined := {})
    return defined["touch"]


def test_it_touches_the_selected_keys(server, touch):
    server.fill(k=100, other=5)
    assert touch(server.url, "k:*", dry_run=True).would_change == 100
    assert "touch" not in server.calls()
    assert touch(server.url, "k:*").changed == 100


@pytest.mark.parametrize("selection", ["*", Selection("k:*", no_ttl=True)], ids=str)
def test_it_refuses_what_it_would_get_wrong(server, touch, selection):
    server.fill(k=100)
    with pytest.raises(RefusedError):
        touch(server.url, selection)
    assert "touch" not in server.calls()
