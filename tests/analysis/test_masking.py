"""Ids that are made of letters alone reach no report, and ordinary words stay readable."""

import random
import string

import pytest

import keysweep
from rig import cli

LOWER, UPPER = string.ascii_lowercase, string.ascii_uppercase
WORDS = [
    "session_config",
    "celery-task-meta",
    "subscriptionmanagement",
    "internationalization",
    "notificationpreferences",
    "jwtrefreshtokenblacklist",
    "benutzerverwaltung",
    "elasticsearch",
    "kafkaconsumeroffsets",
    "rabbitmq",
    "shoppingCartItems",
    "prod-auth-sess-mgmt",
    "PHPSESSID",
]


def tokens(alphabet, length, count):
    chance = random.Random(f"{alphabet}{length}")
    return ["".join(chance.choices(alphabet, k=length)) for _ in range(count)]


def shapes(server):
    return {leaf.shape for leaf in keysweep.audit(server.url).tree.leaves()}


@pytest.mark.parametrize("count", [1, 2, 6])
def test_no_output_shows_an_id_of_random_letters(server, tmp_path, count):
    kinds = [(LOWER, 16), (LOWER, 20), (LOWER, 24), (LOWER, 32), (UPPER, 12), (UPPER, 16)]
    kinds += [(LOWER + "234567", 16), (UPPER + "234567", 32), (LOWER + UPPER, 20)]
    places = ["session:%s", "otp:%s", "cache:%s:page", "tmp_%s", "lock:{%s}", "nonce:%s"]
    places += ["csrf:%s", "rl:%s", "captcha.%s"]
    secrets = []
    for place, kind in zip(places, kinds, strict=True):
        secrets += tokens(*kind, count)
        server.put(*(place % token for token in secrets[-count:]))
    page, policy = tmp_path / "audit.html", tmp_path / "policy.toml"
    policy.write_text('version = 1\n[[rule]]\nmatch = "*"\nrequire_ttl = true\n')
    runs = [
        cli(*arguments, "-u", server.url)
        for arguments in (
            ("delete", "--all", "--dry-run"),
            ("delete", "missing:*", "--dry-run"),
            ("delete", "page*", "--dry-run"),
            ("audit", "--html", page),
            ("audit", "--json"),
            ("audit", "--suggest-policy"),
        )
    ]
    runs.append(cli("check", "--policy", policy, "-u", server.url, code=4))
    shown = page.read_text() + "".join(run.stdout + run.stderr for run in runs)
    assert "session:<id>" in shown
    assert [secret for secret in secrets if secret[-8:] in shown] == []


def test_a_code_in_groups_is_masked(server):
    server.put("recovery:" + "-".join(tokens(LOWER, 5, 4)), "pair:" + "-".join(tokens(UPPER, 4, 4)))
    assert shapes(server) == {"recovery:<id>", "pair:<id>"}


def test_ids_that_can_be_pronounced_are_told_by_their_siblings(server):
    chance = random.Random(0)
    syllables = [consonant + vowel for consonant in "dlmnrst" for vowel in "aeio"]
    readable = ["".join(chance.choices(syllables, k=10)) for _ in range(7)]
    server.put(*(f"invite:{token}" for token in readable[:6]), "invite:settings")
    server.put(f"reset:{readable[6]}", f"reset:{tokens(LOWER, 20, 1)[0]}")
    assert shapes(server) == {"invite:<id>", "invite:settings", "reset:<id>"}


def test_words_and_namespaces_stay_readable(server):
    server.put(*WORDS, *(f"{word}:1" for word in WORDS), *(f"app:{word}" for word in WORDS[:9]))
    assert shapes(server) == {
        *WORDS,
        *(f"{word}:<int>" for word in WORDS),
        *(f"app:{word}" for word in WORDS[:9]),
    }
