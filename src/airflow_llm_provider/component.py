"""The base class of engines and runtimes."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar


@dataclass(kw_only=True)
class Component:
    """A set of plain options that a job file names by its ``kind``. They are checked when the job runs."""

    kind: ClassVar[str]

    @property
    def template_fields(self) -> tuple[str, ...]:
        """Let Airflow render the options of an engine that is given to a task of one's own."""
        return tuple(option.name for option in fields(self))

    def conn_ids(self) -> list[str]:
        """Name the Airflow Connections that it needs. By default these are its options that end in ``conn_id``."""
        found = []
        for name, value in vars(self).items():
            if isinstance(value, Component):
                found += value.conn_ids()
            elif value and name.endswith("conn_id"):
                found += [value] if isinstance(value, str) else value
        return found

    def to_dict(self) -> dict[str, Any]:
        """Return the options as a job file would give them, without the values of ``env``, which may be secrets."""
        options: dict[str, Any] = {"kind": self.kind}
        for name, value in vars(self).items():
            plain = value.to_dict() if isinstance(value, Component) else value
            options[name] = dict.fromkeys(value, "***") if name == "env" else plain
        return options


@dataclass(kw_only=True, repr=False)
class Written(Component):
    """An engine that is written as a mapping. Airflow would store and show a plain one whole, with its secrets."""

    options: Mapping[str, Any]

    def __repr__(self) -> str:
        return repr(_shown(self.options))


def hide_secrets(engine: Any) -> Any:
    """Return an operator's ``engine`` in a form that Airflow may show."""
    return Written(options=engine) if isinstance(engine, Mapping) and _shown(engine) != engine else engine


def _shown(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: "***" if name in ("env", "pod_template") else _shown(value) if isinstance(value, Mapping) else value
        for name, value in options.items()
    }
