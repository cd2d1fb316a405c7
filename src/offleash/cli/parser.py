"""A parser that reports a mistake as an `OffleashError`, and wraps its help without breaking flags."""

import argparse
import textwrap
from typing import Any, NoReturn

from offleash.cli.flags import StoreOnce
from offleash.errors import OffleashError


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        """Wrap the text, but never at a hyphen, which would cut a flag or a name in two."""
        return textwrap.wrap(text, width, break_on_hyphens=False)


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=_Formatter, allow_abbrev=False, **options)
        self.register("action", None, StoreOnce)

    def error(self, message: str) -> NoReturn:
        raise OffleashError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")
