"""What is typed is read exactly, or refused."""

import pytest

from rig import one_line


@pytest.mark.parametrize(
    "words",
    [
        "--ttl-over 30d --ttl-over 1h",
        "--max-keys=5 --max-keys 500",
        "-a one --pass two",
        "--progress plain --progress none",
    ],
)
def test_an_option_with_one_value_is_refused_twice(server, words):
    client = server.client()
    client.set("a:1", 1, ex=7200)
    line = one_line("delete", "a:*", "--yes", "-u", server.url, *words.split(), code=2)
    assert "can be given only once" in line
    assert client.exists("a:1")
