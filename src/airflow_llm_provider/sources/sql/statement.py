"""Writes a statement as a driver wants it. Names are quoted and parameters are bound, so both stay text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_llm_provider.errors import InvalidJob

_NAME_PART = r'"(?:[^"]|"")+"(?=\.|\Z)|[^.]+'
_PARAMETER = r"|(?<![:\w]):(?P<name>[^\W\d]\w*)"
#: Each passes over a dialect's strings, quoted names and comments, and finds the parameters between them.
_STANDARD = re.compile(
    r"""\b[eE]'(?:\\.|''|[^'\\])*'|'[^']*'|"[^"]*"|`[^`]*`|(?<!\w)(\$(?:[^\W\d]\w*)?\$).*?\1|--[^\n]*|/\*.*?\*/"""
    + _PARAMETER,
    re.DOTALL,
)
_WITH_BACKSLASHES = re.compile(
    r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`[^`]*`|(?:--|\#)[^\n]*|/\*.*?\*/""" + _PARAMETER, re.DOTALL
)
_MARKS = {"qmark": "?", "format": "%s", "pyformat": "%(p{})s", "numeric": ":{}", "named": ":p{}", "dollar": "${}"}


def name_parts(table: str) -> list[str]:
    """Split ``schema.table`` at its dots. A part that holds a dot stands in double quotes."""
    parts = re.findall(_NAME_PART, table)
    if ".".join(parts) != table or "\0" in table:
        raise InvalidJob(f'{table!r} is no name of a table. Write table, schema.table or "a name with a . in it".')
    return [part[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")+"', part) else part for part in parts]


def quoted(*parts: str, quote: str = '"') -> str:
    return ".".join(quote + part.replace(quote, 2 * quote) + quote for part in parts)


@dataclass(frozen=True)
class Statement:
    """A query with its parameters, or else a whole table."""

    query: str | None
    table: str | None
    parameters: Mapping[str, Any]

    def text(self, quote: str = '"') -> str:
        if self.table:
            return f"select * from {quoted(*name_parts(self.table), quote=quote)}"
        return str(self.query).strip().removesuffix(";")

    def bound(self, style: str, *, quote: str = '"', standard: bool = True) -> tuple[Any, ...]:
        """Return the arguments of a cursor's ``execute``.

        :param style: The driver's ``paramstyle``, or ``dollar`` for ``$1``.
        :param standard: Whether a backslash in a string is known to be plain text.
        """
        text = self.text(quote)
        if not self.parameters:
            return (text,)
        text = text.replace("%", "%%") if style.endswith("format") else text
        found = self._places(_STANDARD, text)
        if not standard and found != self._places(_WITH_BACKSLASHES, text):
            raise InvalidJob(
                "Databases differ on whether one of the query's parameters stands inside a string or a comment. "
                "Write a quote in a string as '' and not as \\', and start a comment with --."
            )
        names = [name for name, _, _ in found]
        if unused := sorted(self.parameters.keys() - set(names)):
            raise InvalidJob(f"The query doesn't use the parameter {unused[0]!r}. Write :{unused[0]} without quotes.")
        for number, (_, start, end) in reversed(list(enumerate(found, 1))):
            text = text[:start] + _MARKS[style].format(number) + text[end:]
        values = {f"p{number}": self.parameters[name] for number, name in enumerate(names, 1)}
        return text, values if style in ("named", "pyformat") else list(values.values())

    def _places(self, tokens: re.Pattern[str], text: str) -> list[tuple[str, int, int]]:
        return [(match["name"], *match.span()) for match in tokens.finditer(text) if match["name"] in self.parameters]
