"""The restore of a trimmed list is exact, or leaves the list alone and says so."""

import pytest

import keysweep
from keysweep import Pace
from quirks import Quirk
from rig import cli


@pytest.fixture
def trimmed(server, tmp_path):
    def trim(entries, **options):
        if entries:
            server.redis.rpush("q", *entries)
        keysweep.trim(
            server.url, "q", max_length=10, keep="tail", backup=tmp_path / "undo", **options
        )
        return tmp_path / "undo"

    return trim


def restored(url, undo, **options):
    """Whether it claims to be complete."""
    try:
        return keysweep.restore(url, undo, **options).status == "complete"
    except keysweep.IncompleteError:
        return False


def test_new_entries_that_look_like_the_saved_ones_are_not_taken_for_them(server, trimmed):
    undo = trimmed(["x"] * 50)
    server.redis.rpush("q", *["x"] * 40)
    done = cli("restore", undo, "-y", "-u", server.url, code=3)
    assert "cannot tell" in done.stdout + done.stderr
    assert server.redis.llen("q") == 50
    assert restored(server.url, undo, replace=True)
    assert server.redis.llen("q") == 90


def test_entries_behind_a_newer_one_are_not_pushed_again(server, trimmed):
    undo = trimmed(range(50))
    assert restored(server.url, undo)
    assert restored(server.url, undo, replace=True)
    server.redis.lpush("q", "requeued")
    assert not restored(server.url, undo)
    assert server.redis.llen("q") == 51


def test_a_queue_that_has_moved_on_gets_its_entries(server, trimmed):
    undo = trimmed(range(50))
    server.redis.pipeline().lpop("q", 5).rpush("q", *range(50, 99)).execute()
    assert restored(server.url, undo)
    assert list(map(int, server.redis.lrange("q", 0, -1))) == [*range(40), *range(45, 99)]


def test_a_resumed_trim_does_not_forget_what_it_removed(server, trimmed):
    trimmed(["x"] * 50, resume=True, pace=Pace(max_keys=20))
    undo = trimmed(["x"] * 20, resume=True)
    assert not restored(server.url, undo)
    assert restored(server.url, undo, replace=True)
    assert server.redis.llen("q") == 70


def test_a_lost_reply_does_not_make_replace_push_twice(server, stack, trimmed):
    undo, pushes = trimmed(["x"] * 50), []
    server.redis.rpush("q", "x")

    def dropping(command, forward):
        reply = forward(command)
        if not pushes and server.redis.llen("q") > 11:
            pushes.append(server.redis.llen("q"))
            raise ConnectionError
        return reply

    assert not restored(stack.enter_context(Quirk(server, dropping)).url, undo, replace=True)
    assert [server.redis.llen("q")] == pushes


@pytest.mark.parametrize(("cycle", "saved", "pushed"), [(12, 9, 0), (20, 15, 40), (9, 5, 9)])
def test_a_cycle_that_is_popped_up_to_its_repeat_is_not_restored_yet(
    server, trimmed, cycle, saved, pushed
):
    entries = [n % cycle for n in range(saved + 10 + pushed + cycle)]
    undo = trimmed(entries[: saved + 10])
    server.redis.rpush("q", *entries[saved + 10 :][: pushed or cycle - 1])
    server.redis.lpop("q", cycle - saved)
    length = server.redis.llen("q")
    assert not restored(server.url, undo)
    assert restored(server.url, undo, replace=True)
    assert server.redis.llen("q") == length + saved


def test_one_new_entry_is_not_taken_for_the_last_of_many_like_it(server, tmp_path):
    server.redis.rpush("q", *["x"] * 40)
    keysweep.trim(server.url, "q", max_length=0, keep="tail", backup=tmp_path / "undo")
    server.redis.rpush("q", "x")
    assert not restored(server.url, tmp_path / "undo")


@pytest.mark.parametrize("pushed", [0, 36])
def test_a_cycle_that_is_popped_between_two_runs_loses_no_saved_entry(server, trimmed, pushed):
    trimmed([n % 12 for n in range(60)], resume=True, pace=Pace(max_keys=9))
    server.redis.lpop("q", 3)
    undo = trimmed([n % 12 for n in range(pushed)], resume=True)
    assert not restored(server.url, undo)
    assert restored(server.url, undo, replace=True)
    assert server.redis.llen("q") == 57 + pushed


def test_entries_that_a_restart_brought_back_are_restored_once(server, trimmed):
    trimmed(range(50), resume=True, pace=Pace(max_keys=20))
    server.redis.lpush("q", *reversed(range(20)))
    assert restored(server.url, trimmed([], resume=True))
    assert list(map(int, server.redis.lrange("q", 0, -1))) == list(range(50))


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_list_that_was_refilled_does_not_pass_for_restored(server, tmp_path, is_resumed):
    undo = tmp_path / "undo"
    for key in "aq":
        server.redis.rpush(key, *range(50))
    keysweep.trim(server.url, "[aq]", max_length=10, keep="tail", backup=undo)
    refilled = [*range(8), *range(100, 142)]  # its old end, and its old length
    server.redis.pipeline().delete("q").rpush("q", *refilled).execute()
    if is_resumed:
        assert not restored(server.url, undo, resume=True, pace=Pace(max_keys=5))
    assert not restored(server.url, undo, resume=is_resumed)
    assert list(map(int, server.redis.lrange("a", 0, -1))) == list(range(50))
    assert list(map(int, server.redis.lrange("q", 0, -1))) == refilled
    assert restored(server.url, undo, selection="q", replace=True)
    assert list(map(int, server.redis.lrange("q", 0, -1))) == [*range(40), *refilled]


def test_a_second_restore_of_a_list_that_has_grown_pushes_nothing(server, trimmed):
    undo = trimmed(range(50))
    assert restored(server.url, undo)
    server.redis.rpush("q", 50)
    assert restored(server.url, undo)
    assert list(map(int, server.redis.lrange("q", 0, -1))) == list(range(51))


def test_a_list_that_was_refilled_between_two_runs_loses_no_saved_entry(server, trimmed):
    trimmed(range(50), resume=True, pace=Pace(max_keys=20))
    server.redis.delete("q")
    refilled = [*range(8), *range(100, 142)]
    undo = trimmed(refilled, resume=True)
    assert not restored(server.url, undo)
    assert restored(server.url, undo, replace=True)
    assert list(map(int, server.redis.lrange("q", 0, -1))) == [*range(20), *refilled]


@pytest.mark.parametrize("saved", [9, 10])
def test_equal_entries_are_restored_once_to_a_list_that_was_emptied(server, trimmed, saved):
    undo = trimmed(["x"] * (10 + saved))
    server.redis.delete("q")
    assert restored(server.url, undo)
    assert not restored(server.url, undo)
    assert server.redis.llen("q") == saved


def test_entries_behind_a_newer_one_are_not_pushed_again_to_a_list_that_has_shrunk(server, trimmed):
    undo = trimmed(range(13))
    assert restored(server.url, undo)
    server.redis.pipeline().lpush("q", "requeued").rpop("q", 5).execute()
    assert not restored(server.url, undo)
    assert server.redis.llen("q") == 9


@pytest.mark.parametrize("folder", ["state", "other"])
@pytest.mark.parametrize(
    ("entries", "kept", "pushed", "popped"),
    [
        ("x" * 19, 10, "", 10),  # it has the end that the trim left, and is shorter
        ("ab" * 9, 10, "", 9),
        ("abcdefghijklm", 10, "!", 5),  # shorter too, and a newer entry hides them
        ("abcdefghijklm", 3, "!", 5),  # the last that was saved has been popped
        ("xabx", 1, "", 1),  # it starts like the few that were left
        ("abcx", 1, "x", 0),
    ],
)
def test_a_list_that_has_changed_since_its_restore_gets_no_entry_twice(
    server, tmp_path, monkeypatch, folder, entries, kept, pushed, popped
):
    undo = tmp_path / "undo"
    server.redis.rpush("q", *entries)
    keysweep.trim(server.url, "q", max_length=kept, keep="tail", backup=undo)
    assert restored(server.url, undo)
    assert b"".join(server.redis.lrange("q", 0, -1)).decode() == entries
    if pushed:
        server.redis.lpush("q", pushed)
    server.redis.ltrim("q", 0, -1 - popped)
    before = server.redis.lrange("q", 0, -1)
    monkeypatch.setenv("KEYSWEEP_STATE_DIR", str(tmp_path / folder))
    assert not restored(server.url, undo)
    assert server.redis.lrange("q", 0, -1) == before


def test_a_restored_list_that_no_longer_shows_it_is_left_alone(server, tmp_path):
    server.redis.rpush("q", *range(5))
    keysweep.trim(server.url, "q", max_length=0, keep="tail", backup=tmp_path / "undo")
    assert restored(server.url, tmp_path / "undo")
    server.redis.pipeline().ltrim("q", 1, -2).lpush("q", "new").execute()
    assert not restored(server.url, tmp_path / "undo")
    assert server.redis.lrange("q", 0, -1) == [b"new", b"1", b"2", b"3"]


@pytest.mark.parametrize(("kept", "pushed"), [(3, 0), (3, 2), (3, 6000), (10, 6000)])
def test_a_list_that_has_only_grown_gets_its_entries(server, tmp_path, kept, pushed):
    server.redis.rpush("q", *range(20))
    keysweep.trim(server.url, "q", max_length=kept, keep="tail", backup=tmp_path / "undo")
    if pushed:
        server.redis.rpush("q", *range(20, 20 + pushed))
    assert restored(server.url, tmp_path / "undo")
    assert list(map(int, server.redis.lrange("q", 0, -1))) == list(range(20 + pushed))
