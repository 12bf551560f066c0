"""ACL rules as values. test_guard.py checks the same analysis against a real server."""

import pytest

from keysweep.acl.rules import GRANTING, GUARDED, Selector, User, as_typed, closing_edit

EVERYTHING = (*GUARDED, *GRANTING)
MODERN = {"read": {"keys", "get"}, "write": {"flushdb", "flushall"}, "admin": set(GRANTING)}
WITHOUT_SUBCOMMANDS = MODERN | {"admin": {"acl"}}


def user(root, *selectors):
    others = tuple(Selector(tuple(rules.split()), ("~a:*",)) for rules in selectors)
    return User("app", Selector(tuple(root.split())), others)


@pytest.mark.parametrize(
    ("rules", "allowed"),
    [
        ("-@all +get +hkeys +keysx", {}),
        ("-@all +@read", {"keys": "+@read"}),
        ("-@all +keys -@read", {}),
        ("-@all -@read +KEYS", {"keys": "+KEYS"}),
        ("-@all +flushdb|async", {"flushdb": "+flushdb|async"}),
        ("-@all +flushdb|async -@write", {}),
        ("-@all +acl -acl|setuser", {"acl|load": "+acl"}),
        ("-@all +acl|whoami", {}),
        ("+@all -@read -@admin -flushdb", {"flushall": "+@all"}),
    ],
)
def test_the_last_rule_that_covers_a_command_decides(rules, allowed):
    assert user(rules).allowed(EVERYTHING, MODERN) == allowed


def test_a_selector_allows_what_the_root_forbids_and_all_are_rewritten():
    app = user("-@all +get", "-@all +set", "-@all +@read")
    assert app.allowed(EVERYTHING, MODERN) == {"keys": "(+@read)"}
    edit = closing_edit(app, EVERYTHING, MODERN)
    assert edit.rules == ("clearselectors", "(~a:* -@all +set)", "(~a:* -@all +@read -keys)")
    assert edit.revert == ("clearselectors", "(~a:* -@all +set)", "(~a:* -@all +@read)")


def test_a_closed_user_needs_no_edit():
    assert closing_edit(user("+@all -@read -@write -acl"), EVERYTHING, MODERN) is None


def test_a_server_that_cannot_forbid_a_subcommand_gets_the_others_back():
    app = user("-@all +acl|setuser +acl|whoami")
    assert closing_edit(app, EVERYTHING, MODERN).rules == ("-acl|setuser",)
    assert closing_edit(app, EVERYTHING, WITHOUT_SUBCOMMANDS).rules == ("-acl", "+acl|whoami")


def test_words_are_quoted_for_the_prompt():
    words = ["+@all", "(a b)", "it's", 'a"b', "\x1b[2J", "\udcff", ""]
    assert as_typed(words) == r'''+@all "(a b)" "it's" "a\"b" "\x1b[2J" "\xff" ""'''
