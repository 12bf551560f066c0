"""Options that commands share are declared once, as the parameters of a function.

A command's parameter annotated with `Group(function)` stands for all of that function's
parameters on the command line, and receives what the function returns.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import typer


@dataclass(frozen=True)
class Group:
    build: Callable[..., object]


def panel(title: str) -> Callable[..., Any]:
    """Makes options that --help shows together: `option(name, help, metavar)`."""

    def option(names: str, help: str, metavar: str | None = None) -> Any:
        return typer.Option(*names.split(), help=help, metavar=metavar, rich_help_panel=title)

    return option


def with_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    builders = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        marks = getattr(parameter.annotation, "__metadata__", ())
        if marks and isinstance(marks[0], Group):
            builders[name] = with_groups(marks[0].build)
            parameters += inspect.signature(builders[name]).parameters.values()
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))

    @wraps(command)
    def flattened(**given: Any) -> Any:
        for name, build in builders.items():
            given[name] = build(
                **{own: given.pop(own) for own in inspect.signature(build).parameters}
            )
        return command(**given)

    flattened.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flattened.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flattened
