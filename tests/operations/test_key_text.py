"""Text that selects keys reaches the right bytes in bounded time, or is refused."""

import io
import re
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keysweep
from keysweep import RefusedError, Selection
from rig import cli, one_line, spawn


def policy_with(tmp_path, text):
    path = tmp_path / "policy.toml"
    path.write_text(f"version = 1\n{text}\n", encoding="utf-8")
    return path


@pytest.mark.parametrize(
    "call",
    [
        lambda client: keysweep.delete(client, Selection("a:*", exclude=["a:é"])),
        lambda client: keysweep.delete(client, Selection(prefix=iter(["a:é"]))),
        lambda client: keysweep.delete(client, Selection("a:*", regex="[^é]$")),
        lambda client: keysweep.delete(client, Selection(index="é")),
        lambda client: keysweep.delete(client, Selection(keys_from=["a:1", "a:é"])),
        lambda client: keysweep.delete(client, Selection(keys_from=io.BytesIO("a:é".encode()))),
        lambda client: keysweep.delete(client, Selection(keys_from=io.BytesIO('"é"'.encode()))),
        lambda client: keysweep.delete_members(client, "é", "a:*"),
        lambda client: list(keysweep.members(client, "é")),
        lambda client: keysweep.audit(client, separator="§"),
    ],
)
def test_text_that_the_client_would_encode_otherwise_is_refused(server, call):
    client = server.client(encoding="latin-1")
    client.mset({"a:é": 1, "a:1": 1})
    with pytest.raises(RefusedError, match="as bytes"):
        call(client)
    assert client.dbsize() == 2


def test_ascii_and_bytes_work_with_such_a_client(server):
    client = server.client(encoding="latin-1")
    client.mset({b"a:\xe9": 1, "a:1": 1})  # as bytes: with hiredis, redis-py 6.0 writes UTF-8
    selection = Selection("a:*", exclude=[b"a:\xe9"])
    keysweep.audit(server.url, selection, separator="§")
    assert keysweep.delete(client, selection).changed == 1
    assert keysweep.delete(client, Selection(keys_from=io.BytesIO(rb'"a:\xe9"'))).changed == 1


def test_even_ascii_is_refused_where_the_client_writes_other_bytes_for_it(server):
    with pytest.raises(RefusedError, match="utf-16"):
        keysweep.delete(server.client(encoding="utf-16"), "a:*")


@pytest.mark.parametrize("call", ["check", "delete"])
def test_a_policy_whose_text_the_client_would_encode_otherwise_is_refused(server, tmp_path, call):
    client = server.client(encoding="latin-1")
    client.set("a:é", 1)
    policy = policy_with(tmp_path, 'protected = ["a:é"]\nnamespaces = ["a"]')
    with pytest.raises(RefusedError, match="policy"):
        getattr(keysweep, call)(client, selection="a:*", policy=policy)
    assert client.dbsize() == 1


@pytest.mark.parametrize(
    "options", [{"all": "false"}, {"no_ttl": "false"}, {"exclude": [7]}, {"prefix": "\ud800"}]
)
def test_an_argument_of_the_wrong_kind_is_refused(options):
    with pytest.raises(RefusedError):
        Selection("a:*", **options)


def test_an_empty_policy_variable_stops_every_change(server, tmp_path, monkeypatch):
    server.put("a:1", "a:2")
    server.redis.sadd("set", "a:1")
    keysweep.delete(server.url, "a:2", backup=tmp_path / "undo")
    monkeypatch.setenv("KEYSWEEP_POLICY", "")
    for command in (
        ["delete", "a:*"],
        ["delete", "a:*", "--policy", policy_with(tmp_path, "")],
        ["expire", "a:*", "--ttl", "1h"],
        ["persist", "a:*"],
        ["flush", "-n", "0"],
        ["members", "set", "a:*", "--delete"],
        ["restore", tmp_path / "undo"],
    ):
        assert "KEYSWEEP_POLICY" in one_line(*command, "-y", "-u", server.url, code=2)
    assert cli("scan", "a:*", "-u", server.url).stdout == "a:1\n"


def ended(stack, *arguments):
    """In a process of its own, since a hanging `re` would take the test run with it."""
    process = spawn(stack, *arguments)
    output = "".join(process.communicate(timeout=60))
    assert "Traceback" not in output
    return process.returncode, output


def test_a_nested_repeat_gives_its_answer(server, stack):
    server.put("a" * 40 + "!", "aaa")
    assert ended(stack, "delete", "a*", "--regex", "(a+)+$", "-y", "-u", server.url)[0] == 0
    assert server.keys() == {b"a" * 40 + b"!"}


@pytest.mark.parametrize(
    ("command", "keys"),
    [
        (["delete", "-y"], ["a" * 60 + "!"]),
        (["audit"], ["a" * 60 + "!"]),
        (["scan"], ["a" * 22 + f"!{n}" for n in range(5000)]),
    ],
)
def test_a_regex_that_would_not_end_fails_with_the_cause(server, stack, command, keys):
    server.put(*keys)
    code, output = ended(stack, *command, "a*", "--regex", "(a|aa)+$", "-u", server.url)
    assert (code, "takes too long" in output) == (1, True)


@pytest.mark.parametrize(
    ("command", "text"),
    [(["delete", "a*", "-y"], 'protected = ["{}"]'), (["check"], 'namespaces = ["{}"]')],
)
def test_so_does_a_pattern_of_a_policy(server, stack, tmp_path, command, text):
    server.put("a" * 5000)
    policy = policy_with(tmp_path, text.format("<hex>*" * 6 + "<int>"))
    code, output = ended(stack, *command, "--policy", policy, "-u", server.url)
    assert (code, "takes too long" in output, server.redis.dbsize()) == (1, True, 1)


def test_a_repeat_count_that_would_fill_memory_is_refused():
    with pytest.raises(RefusedError, match="repeats"):
        Selection(regex="(?:a{1000}){1000}")


def test_two_negated_classes_stay_alternatives():
    assert Selection(regex="[^a]|[^b]").pick([b"a"]) == [b"a"]


PIECES = r"a b { } {id} {e<=1} {,} {} {1,2} [^a] [a[:digit:]] []a] ] \{ | * + ? . ^ $ \b \d # \1"
pieces = st.sampled_from([*PIECES.split(), " ", "\n", "à", "{1, 2}", "(?#[)", "# [\n"])
regexes = st.recursive(
    st.lists(pieces, min_size=1, max_size=4).map("".join),
    lambda inner: st.builds(
        "{}({}{}){}".format,
        inner | st.just(""),
        st.sampled_from(["", "?:", "?x:", "?-x:", "?i:", "?!"]),
        inner,
        inner | st.just(""),
    ),
    max_leaves=4,
)


@settings(max_examples=300)
@given(st.sampled_from(["", "(?x)"]), regexes, st.lists(st.text("abAd1{}[]: #\nà", min_size=1)))
def test_a_regex_means_what_it_means_to_python(flags, regex, texts):
    pattern = (flags + regex).encode()
    keys = [text.encode() for text in (*texts, regex, "a{id}", "1", "d]", "à", "a{e<=1}")]
    try:
        with warnings.catch_warnings(action="error"):
            search = re.compile(pattern).search
    except (re.error, Warning):
        with pytest.raises(RefusedError):
            Selection(regex=pattern)
    else:
        assert Selection(regex=pattern).pick(keys) == list(filter(search, keys))
