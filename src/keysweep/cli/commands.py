"""The table of commands. Only the one that runs is imported, so that --help starts quickly."""

from collections.abc import Collection
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from keysweep.cli import terminal
from keysweep.cli.groups import with_groups
from keysweep.errors import RefusedError

# Each is the function of that name in the module of that name.
SUMMARIES = {
    "scan": "List the selected names, each once.",
    "delete": "Remove the selected keys, at a pace that other clients do not notice.",
    "expire": "Give TTLs to the selected keys, spread so that their expiry is no incident.",
    "persist": "Take the TTLs away from the selected keys.",
    "restore": "Undo a run that was made with --backup.",
    "members": "List, or with --delete remove, members inside one big hash, set or sorted set.",
    "flush": "Empty one dedicated database, named with -n, with FLUSHDB ASYNC on every primary.",
    "audit": "Show what is in the keyspace, what it costs, and what is wrong with it.",
    "check": "Hold the keyspace against a policy file: exit 4 if it breaks a rule.",
    "guard": "Show who can still run KEYS, FLUSHDB and FLUSHALL; --apply closes that.",
    "demo": "Watch KEYS + DEL, then keysweep, from another client's seat, on a throwaway server.",
    "lab": "See how Redis behaves, in the browser, on a throwaway server.",
}


# An empty password is no password, and an empty prefix is allowed together with --all.
_MAY_BE_EMPTY = ("password", "prefix")


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse empty values while they are still text: as a path, '' is the current folder."""
        given = self.make_parser(ctx).parse_args(list(args))[0]
        for option in self.params:
            value = given.get(option.name or "")
            is_empty = "" in (value if isinstance(value, list) else [value])
            must_be_filled = option.param_type_name == "option" and option.name not in _MAY_BE_EMPTY
            if is_empty and must_be_filled and not ctx.resilient_parsing:
                raise RefusedError(
                    f"{option.opts[0]} is empty (an unset shell variable?); give it a value"
                )
        return super().parse_args(ctx, args)


def program(loaded: Collection[str]) -> typer.Typer:
    """The commands that are not `loaded` only fill their line in --help."""
    app = typer.Typer(
        name="keysweep",
        no_args_is_help=True,
        pretty_exceptions_enable=False,  # they can show local variables, and so passwords
        rich_markup_mode="rich" if loaded else None,  # its panels take as long again to import
        context_settings={"max_content_width": 100},
    )
    app.callback()(_keysweep)
    for name, summary in SUMMARIES.items():
        if name in loaded:
            command = with_groups(getattr(import_module(f"keysweep.cli.{name}"), name))
            app.command(name, cls=_Command, help=summary)(command)
        else:
            app.command(name, short_help=summary)(lambda: None)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        terminal.out.out(f"keysweep {import_module('importlib.metadata').version('keysweep')}")
        raise typer.Exit


def _keysweep(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Bulk work on the keys of a live Redis or Valkey, while no other client notices."""
