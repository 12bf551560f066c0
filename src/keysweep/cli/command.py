"""Making a Click command of declared options, and reading what was typed."""

import re
import shutil
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

import click

from keysweep.cli.views import terminal
from keysweep.cli.views.outcome import outcome
from keysweep.errors import RefusedError
from keysweep.spec import options as opt
from keysweep.spec.kinds import Arguments, Choice, File, Flag, Given, Option

T = TypeVar("T")
Rows = Sequence[tuple[str, str]]  # an option or a command, and what it does
Options = Sequence[Option[Any]]

_MIN_WIDTH, _MAX_WIDTH = 50, 100
_MAX_COLUMN = 26  # where the explanations start; a longer option gets a line of its own
_LIKE_AN_OPTION = re.compile(r"--?[A-Za-z][^\s*]*")  # known or not; but no sentence or pattern
_PACKAGE = Path(__file__).parents[1]
# Any other command comes after these, in the help.
_ORDER = (
    "scan delete expire persist trim rename backup restore members flush apply runs audit check "
    "enforce guard demo lab"
)

YES = Flag(
    "yes", help="Go ahead without asking. Required when there is no terminal.", flags="-y --yes"
)
JSON = Flag("json", help="Print the result as one JSON object, for scripts.")
COUNT = Flag("count", help="Print only the number of matches.")
SHOW_KEYS = Flag(
    "show_keys",
    help="Show real keys in the preview. By default their ids are masked, since they can be "
    "secrets.",
)
PROGRESS = Choice(
    "progress",
    "auto|plain|json|none",
    "Choose what goes to standard error meanwhile: a live display on a terminal, a line every few "
    "seconds, a line of JSON for each event, or no progress.",
    default="auto",
    choices=("auto", "plain", "json", "none"),
)
MONITORING = (PROGRESS, *opt.METRICS)


@cache
def summaries() -> dict[str, str]:
    """Each file of operations/ or cli/commands/ is a command. Importing them all would be slow."""
    found = {}
    for path in (*_PACKAGE.glob("cli/commands/[!_]*.py"), *_PACKAGE.glob("operations/[!_]*.py")):
        with path.open(encoding="utf-8") as file:
            found[path.stem] = file.readline().strip('"\n')
    return {name: found[name] for name in (*_ORDER.split(), *sorted(found))}


class Command(click.Command):
    """A command whose help opens with examples, followed by the most used options.

    `run` gets every option's text by its name, and returns the exit code. `examples` maps what each
    does to its command line. `common` holds the flags to list first.
    """

    def __init__(
        self,
        name: str,
        run: Callable[[Given], int],
        *,
        examples: Mapping[str, str],
        common: str,
        options: Options,
        groups: Mapping[str, Options] | None = None,
    ) -> None:
        self.run, self.examples, self.summary = run, examples, summaries()[name]
        groups = {"More options": options, **(groups or {})}
        groups = {title: [p for o in each for p in o.parameters] for title, each in groups.items()}
        every = [option for group in groups.values() for option in group]
        self.arguments = [option for option in every if not option.all_flags]
        self.groups = {title: [o for o in each if o.all_flags] for title, each in groups.items()}
        by_flag = {flag: option for option in every for flag in option.all_flags}
        self._common = [by_flag[flag] for flag in common.split()]
        parameters: list[click.Parameter] = [
            _Flag(each) if each.all_flags else _argument(each) for each in every
        ]
        super().__init__(name, params=parameters, help=self.summary)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Click takes any word as a value, so `--exclude $UNSET --dry-run` would be no dry run."""
        rest = super().parse_args(ctx, list(args))
        options = [each for each in self.get_params(ctx) if isinstance(each, click.Option)]
        flags = {flag: option for option in options for flag in option.opts}
        words = iter(() if ctx.resilient_parsing else args)
        for word in takewhile(lambda word: word != "--", words):
            value = next(words, "") if word in flags and not flags[word].is_flag else ""
            name = value.partition("=")[0]
            is_password = word in ("-a", "--pass") and value not in flags  # it can be any text
            if _LIKE_AN_OPTION.fullmatch(name) and not is_password:
                # What is attached to a short option can be a password.
                shown = name if name.startswith("--") else name[:2]
                raise RefusedError(
                    f"{word} needs a value, but the next word, which starts with {shown}, looks "
                    "like an option. If it is the value, join the two as in "
                    f"{max(flags[word].opts, key=len)}=VALUE"
                )
        return rest

    def invoke(self, ctx: click.Context) -> int:
        return self.run(ctx.params)

    def get_help(self, ctx: click.Context) -> str:
        sections = {"Arguments": self.arguments, "Common options": self._common}
        sections |= {
            t: [o for o in each if o not in self._common] for t, each in self.groups.items()
        }
        usage = " ".join([ctx.command_path, *self.collect_usage_pieces(ctx)])
        rows = {title: list(map(help_row, options)) for title, options in sections.items()}
        return help_page(self.summary, self.examples, usage, rows)


def _click_type(option: Option[Any]) -> Any:
    """For Tab completion. A value stays text until its option reads it."""
    if isinstance(option, Choice):
        return click.Choice(option.choices)
    return click.Path(readable=False) if isinstance(option, File) else click.STRING


def _argument(option: Option[Any]) -> click.Argument:
    return click.Argument(
        [option.name],
        metavar=option.metavar,
        type=_click_type(option),
        required=not option.metavar.startswith("["),
        nargs=-1 if option.repeats else 1,
    )


class _Flag(click.Option):
    """Unless its option repeats, a second value is refused: letting the last one win would
    silently drop a filter, or change the server.
    """

    def __init__(self, option: Option[Any]) -> None:
        settings: dict[str, Any] = {"type": _click_type(option), "multiple": option.repeats}
        if option in MONITORING:  # first, so that they apply to a mistake in another option
            settings |= {"is_eager": True, "callback": _start_monitoring}
        settings = {"is_flag": True} if isinstance(option, Flag) else settings
        names = [*option.all_flags, option.name]
        super().__init__(names, metavar=option.metavar, help=option.help, **settings)
        self._option = option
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
        values = value if isinstance(value, list | tuple) else [value]
        if "" in values and not self._option.may_be_empty:
            raise self._option.empty()
        return super().type_cast_value(ctx, value)


def _start_monitoring(context: click.Context, parameter: click.Parameter, text: str | None) -> Any:
    if text and not context.resilient_parsing:
        if parameter.name == PROGRESS.name:
            terminal.err.progress_mode = text
        else:
            outcome.command = context.command.name or ""
            outcome.metrics[parameter.name or ""] = text
    return text


def value(option: Option[T], given: Given) -> T:
    return Arguments([option], {option.name: option.read(given)}, "keysweep")[option]


def values(options: Iterable[Option[Any]], given: Given) -> dict[str, Any]:
    """As a library call takes them."""
    return {option.name: option.read(given) for option in options}


LIMITS = [replace(limit, default=None) for limit in opt.LIMITS]  # for a run that has a pace already


def changed_limits(given: Given) -> dict[str, Any]:
    """`none` lifts one that has no default."""
    return {
        limit.name: None if text == "none" and limit.default is None else value(limit, given)
        for limit in opt.LIMITS
        if (text := given[limit.name]) is not None
    }


def help_row(option: Option[Any]) -> tuple[str, str]:
    term = f"{', '.join(option.all_flags)} {option.metavar}".strip(" []")
    has_default = option.default not in (None, False, ())
    return term, option.help + (
        f" Default: {option.as_text(option.default)}" if has_default else ""
    )


def help_page(
    summary: str, examples: Mapping[str, str], usage: str, sections: Mapping[str, Rows]
) -> str:
    """Click's own layout would break lines inside a flag, at its hyphens."""
    lines = [*_wrap(summary), "", "Examples:"]
    for purpose, command in examples.items():
        lines += [*_wrap(purpose, "  # "), f"  {command}"]  # never wrapped, so it can be pasted
    lines += ["", f"Usage: {usage}"]
    for title, rows in sections.items():
        if rows:
            lines += ["", f"{title}:", *_table(rows)]
    return "\n".join(lines)


def _table(rows: Rows) -> list[str]:
    column = min(_MAX_COLUMN, max(len(term) for term, _ in rows) + 4)
    lines = []
    for term, text in rows:
        first, *rest = _wrap(text, " " * column)
        if len(term) + 4 <= column:
            lines += [f"  {term}".ljust(column) + first.lstrip(), *rest]
        else:
            lines += [f"  {term}", first, *rest]
    return lines


def _wrap(text: str, indent: str = "") -> list[str]:
    width = max(_MIN_WIDTH, min(_MAX_WIDTH, shutil.get_terminal_size().columns))
    lines = textwrap.wrap(
        text, width - 1 - len(indent), break_on_hyphens=False, break_long_words=False
    )
    return [indent + line for line in lines]
