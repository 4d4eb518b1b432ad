"""Commands whose parameters may be whole groups of flags."""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any

import typer

from secateur.cli import flags

Command = Callable[..., Any]

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def command(work: str, example: str) -> Callable[[Command], Command]:
    """Declare a command by a signature and a docstring. Each field of a dataclass parameter becomes a flag.

    `work` is the `module.function` that is called with those parameters, and that returns what to print.
    """

    def register(function: Command) -> Command:
        own = inspect.signature(function).parameters
        groups: dict[str, Any] = {name: x.annotation for name, x in own.items() if is_dataclass(x.annotation)}

        def invoke(context: typer.Context, as_json: bool, **values: Any) -> int:
            from secateur.cli.session import Invocation, run

            given = {name: group(*(values[x.name] for x in fields(group))) for name, group in groups.items()}
            given |= {name: values[name] for name in own.keys() - groups.keys() if values[name] is not None}
            does = resolve_name("secateur.cli.{}:{}".format(*work.split(".")))
            return run(partial(does, **given), Invocation(context.obj, values.get("device")), as_json)

        expanded = [
            flag
            for name, x in own.items()
            for flag in (inspect.signature(groups[name]).parameters.values() if name in groups else [x])
        ]
        keyword = inspect.Parameter.KEYWORD_ONLY
        extras = [
            inspect.Parameter("context", keyword, annotation=typer.Context),
            inspect.Parameter("as_json", keyword, default=False, annotation=flags.Json),
        ]
        parameters = [flag.replace(kind=keyword) for flag in expanded] + extras
        invoke.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        invoke.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        name = function.__name__.rstrip("_")
        text = f"{inspect.getdoc(function)}\n\n\b\nExample:\n  secateur {name} {example}"  # \b stops wrapping
        app.command(name, help=text)(invoke)
        return function

    return register
