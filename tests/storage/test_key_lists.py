import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keysweep import RefusedError, Selection
from keysweep.storage.key_lists import KeyList
from keysweep.text import show_lines


def read(data, column=None):
    listed = KeyList(Selection(keys_from=io.BytesIO(data), column=column))
    return [key for _, key in listed.rows()]


@given(st.lists(st.one_of(st.binary(max_size=8), st.text(max_size=5).map(str.encode)), max_size=6))
def test_what_scan_prints_reads_back_exactly(names):
    assert read(show_lines(names)) == names
    assert read(b"\xef\xbb\xbf" + show_lines(names).replace(b"\n", b"\r\n\r\n")) == names


@pytest.mark.parametrize(
    "data",
    [
        b'id,key\n1,a b\n2,"c,d"\n',
        b"\xef\xbb\xbfid;Key\r\n1;a b\r\n;\r\n\r\n2;c,d\r\n",
        b"Keys to remove\n\nid\tkey\n1\ta b\nid\tkey\n2\tc,d\n3\t\n",
        b'sep=;\n"id";"key";\n"1";"a b";\n"2";"c,d";',
        b'id, key\n1, a b\n2, "c,d"\n',
        b"id | key | n\n1  | a b | 2\n2  | c,d | 3\n",
    ],
)
def test_csv_as_people_save_it(data):
    assert read(data, "key") == [b"a b", b"c,d"]


def test_a_column_by_its_number():
    assert read(b"1;a\n2;b\n", 2) == [b"a", b"b"]


@pytest.mark.parametrize(
    ("data", "column", "cause"),
    [
        ("a\n".encode("utf-16"), None, "UTF-8"),
        ("a\n".encode("utf-16-le"), None, "line 1"),
        (b"a\nb\tc\n", None, "line 2.*`column`"),
        (b'a\n"b\n', None, "line 2"),
        (b"a" * 2_000_000, None, "characters or more"),
        (b"id,name\n1,a\n", "key", "no column is headed"),
        (b"key,key\na,b\n", "key", "two columns"),
        (b"id,key\n1,a,b\n", "key", "line 2"),
        (b"id,key\n1,a\ntotal\n", "key", "line 3"),
        (b'id,key\n1,"a\n2,b\n', "key", "line 3"),
        (b"a,b;c\nd,e;f\n", "1", "unclear"),
        (b"a,b\n", "3", "past the last"),
        (b"key\nk1\nk9|key\nk2|a\n", "key", "could each be its header"),
        (b'key\n"""q"""\n', "key", "starts with a quote"),
    ],
    ids=range(14),
)
def test_ambiguous_files_are_refused(data, column, cause):
    with pytest.raises(RefusedError, match=cause):
        read(data, column)
