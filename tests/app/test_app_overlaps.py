"""A template keeps off the keys of other declarations."""

import pytest

import keysweep
from keysweep.app import Cache, Index, Store, Template


@pytest.fixture
def declared(client):
    """A wide template, and one key of each narrower declaration."""
    store, wide = Store(client), Template("team:{name}", ttl=600)
    store.set(wide, "x", name="ann")  # used before the others are declared
    count, cache = Template("team:count", ttl=600), Cache("team", "page:{n:int}", ttl=600)
    note = Template("note:{id:int}", ttl=600, index=Index("team:notes-{id:int}"))
    store.increment(count)
    store.cached(cache, lambda: "x", n=1)
    store.set(note, "x", id=1)
    return store, wide, (count, cache, note)


def test_a_selection_skips_an_index_a_cache_and_a_narrower_template(place, client, declared):
    store, wide, _ = declared
    kept = place.keys() - {b"team:ann"}
    pages = Template("team:{name}:page:{n:int}", ttl=600)
    store.set(wide, "x", name="notes-x")
    store.set(pages, "x", name="v1", n=1)
    assert keysweep.delete(client, wide.selection()).changed == 2
    assert keysweep.delete(client, pages.selection(n=1)).changed == 1
    assert place.keys() == kept


@pytest.mark.parametrize("name", ["count", "version", "notes-1"])
def test_a_field_cannot_lead_to_the_key_of_another_declaration(place, client, declared, name):
    store, wide, _ = declared
    before = {key: client.dump(key) for key in place.keys("*")}
    for call in (
        lambda: store.set(wide, "x", name=name),
        lambda: store.update(wide, "x", name=name),
        lambda: store.increment(wide, name=name),
        lambda: store.delete(wide, name=name),
        lambda: wide.selection(name=name),
    ):
        with pytest.raises(keysweep.RefusedError, match="belongs to team:"):
            call()
    assert {key: client.dump(key) for key in place.keys("*")} == before


def test_two_declarations_of_one_pattern_share_their_keys(client):
    first, second = Template("twin:{id:int}", ttl=600), Template("twin:{name}", ttl=60)
    Store(client).set(first, "x", id=1)
    assert Store(client).get(second, name="1") == b"x"
    assert keysweep.delete(client, second.selection()).changed == 1
