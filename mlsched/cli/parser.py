"""argparse, with errors of one line."""

import argparse
import re
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import NoReturn, TypeVar

from mlsched.errors import BadInput
from mlsched.model.values import suggest

T = TypeVar("T")
_HELP = partial(argparse.HelpFormatter, width=78)


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, summary: str, arguments: list[str]) -> None:
        description = f"{summary[0].upper()}{summary[1:]}."
        super().__init__(
            f"mlsched {command}", description=description, allow_abbrev=False, formatter_class=_HELP
        )
        self.arguments = arguments
        #: The flags of other schedulers, each with its equivalent here, for error messages.
        self.flag_hints: dict[str, str] = {}
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that -1e-3 is a value

    def add_csv(self) -> None:
        self.add_argument("--csv", action="store_true", help="print the result as CSV")

    def add_settings(self) -> None:
        self.add_argument(
            "--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting"
        )

    def read(self, *, url: bool = True, json: bool = True) -> argparse.Namespace:
        if url:
            self.add_argument("--url", help="the cluster (default: MLSCHED_URL, or the local one)")
        if json:
            self.add_argument("--json", action="store_true", help="print the result as JSON")
        parsed, unknown = self.parse_known_intermixed_args(self.arguments)
        if unknown:
            self.reject(unknown[0])
        return parsed

    def reject(self, argument: str) -> NoReturn:
        if not argument.startswith("-"):
            self.error(f"unexpected argument {argument!r}")
        flag = argument.partition("=")[0]
        flags = [name for name in self._option_string_actions if name.startswith("--")]
        hint = (
            f"did you mean {self.flag_hints[flag]}?"
            if flag in self.flag_hints
            else suggest(flag, flags)
        )
        raise BadInput(f"unknown option {flag}; {hint}")

    def error(self, message: str) -> NoReturn:
        raise BadInput(f"{message.removeprefix('argument ')}; see `{self.prog} --help`")


def checked(parse: Callable[[object], T]) -> Callable[[str], T]:
    """Wrap a value parser as an argparse `type` that keeps its error message."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}, not {text!r}") from None

    return convert


def run_command(parser: Parser, module: str) -> int:
    """Call the function that has the command's name, and return its exit status."""
    command = getattr(import_module(f"mlsched.{module}"), parser.prog.split()[-1].replace("-", "_"))
    return int(command(parser) or 0)
