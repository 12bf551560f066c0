"""How options are declared. Each module here has a group of them, and a function to read it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from keysweep.errors import RefusedError

Given = Mapping[str, Any]  # the parsed command line, by parameter name

FILE_PATH = click.Path(path_type=Path)


class Option(click.Option):
    """An option with a value if it has a `metavar`, else a flag.

    `names` holds its flags, then its parameter name if that differs: "-a --pass password".
    Unless it is `multiple`, a second value is refused: letting the last one win would silently
    drop a filter, or change the server.
    """

    def __init__(
        self,
        names: str,
        metavar: str | None = None,
        *,
        help: str,
        may_be_empty: bool = False,
        **settings: Any,
    ) -> None:
        if metavar is None:
            settings["is_flag"] = True
        super().__init__(names.split(), metavar=metavar, help=help, **settings)
        self._may_be_empty = may_be_empty
        self._takes_one = not (self.is_flag or self.multiple)

    def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
        if self._takes_one:
            parser.add_option(obj=self, opts=self.opts, dest=self.name, action="append")
        else:
            super().add_to_parser(parser, ctx)

    def consume_value(self, ctx: click.Context, opts: Mapping[str, Any]) -> Any:
        if self._takes_one and self.name and self.name in opts:
            first, *others = opts[self.name]
            if set(others) - {first} and not ctx.resilient_parsing:
                raise RefusedError(
                    f"{self.opts[0]} can be given only once; keep the one that you mean"
                )
            opts = {self.name: first}
        return super().consume_value(ctx, opts)

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        """Refuse an empty value while it is still text: as a path, '' is the current folder."""
        values = value if isinstance(value, list | tuple) else [value]
        if "" in values and not self._may_be_empty:
            raise RefusedError(
                f"{self.opts[0]} is empty (an unset shell variable?); give it a value"
            )
        return super().type_cast_value(ctx, value)

    @property
    def help_row(self) -> tuple[str, str]:
        flags, text = ", ".join(self.opts), self.help or ""
        if self.is_flag:
            return flags, text
        if isinstance(self.default, str | int | float):
            text += f" Default: {self.default}"
        return f"{flags} {self.metavar}", text


class Argument(click.Argument):
    def __init__(self, name: str, metavar: str, *, help: str, **settings: Any) -> None:
        super().__init__([name], metavar=metavar, **settings)
        self.help_row = (metavar.strip("[]"), help)


@dataclass(frozen=True)
class OptionGroup:
    """Options that several commands take, and that the help lists under one title."""

    title: str
    options: Sequence[Option]


JSON = Option("--json as_json", help="Print the result as one JSON object, for scripts.")
COUNT = Option("--count", help="Print only the number of matches.")
