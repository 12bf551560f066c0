import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keysweep import RefusedError
from keysweep.storage import backup_format
from keysweep.storage.backup_contents import Contents
from keysweep.storage.backup_format import DamageError, Header, Record
from keysweep.storage.backup_reader import BackupFile
from keysweep.storage.backup_writer import BackupWriter

RECORDS = [Record(b"k\x00%d" % n, b"value %d" % n, n - 1, n) for n in range(12)]


def write(path, records, kind="values"):
    writer = BackupWriter.open(path, Header(kind, 3, "run", "Redis 8", 0), resume=False)
    for at in range(0, len(records), 3):
        writer.add(records[at : at + 3])
        writer.sync()
    writer.close()
    return path.read_bytes()


def read(path):
    with BackupFile.open(path) as file:
        contents = Contents(file)
        contents.read(0, lambda records: None, lambda: None)
        return [r for offset in contents.offsets for r in contents.records(offset)], file.damaged_at


def test_damage_of_any_kind_gives_true_records_and_is_noticed(tmp_path):
    path = tmp_path / "backup"
    whole = write(path, RECORDS)
    assert read(path) == (RECORDS, None)
    places = st.integers(0, len(whole))

    @settings(max_examples=1500)
    @given(places, st.integers(0, 400), st.one_of(st.binary(max_size=4), st.tuples(places, places)))
    def holds(start, removed, inserted):
        inserted = whole[slice(*inserted)] if isinstance(inserted, tuple) else inserted
        removed = len(inserted) if removed % 2 else removed
        path.write_bytes(whole[:start] + inserted + whole[start + removed :])
        try:
            records, damaged_at = read(path)
        except RefusedError:
            return
        assert set(records) <= set(RECORDS)
        assert records == RECORDS or damaged_at

    holds()


@given(st.binary(max_size=80))
def test_a_frame_that_passes_its_checksum_can_still_be_nonsense(data):
    body = zlib.compress(data)
    try:
        records = backup_format.decode_frame(body, zlib.crc32(body))
    except DamageError:
        return
    assert all(record.key in data for record in records)


def test_frames_after_an_unreadable_one_are_found(tmp_path):
    whole, at = write(tmp_path / "backup", RECORDS), backup_format.HEADER_BYTES
    (tmp_path / "backup").write_bytes(whole[:at] + b"junk" + whole[at + 4 :])
    assert read(tmp_path / "backup") == (RECORDS[3:], at)


def test_the_last_record_without_a_tombstone_counts(tmp_path):
    a1, a2, b1, b2, c = (
        Record(n[:1], n, -1, t) for t, n in enumerate((b"a1", b"a2", b"b1", b"b2", b"c"))
    )
    tombstones = [record._replace(payload=b"") for record in (b2, c)]
    write(tmp_path / "backup", [a1, b1, c, a2, b2, *tombstones])
    assert sorted(read(tmp_path / "backup")[0]) == [a2, b1]


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(backup_format, "VERSION", backup_format.VERSION + 1)
        write(tmp_path / "backup", RECORDS)
    with pytest.raises(RefusedError, match="newer"):
        read(tmp_path / "backup")
