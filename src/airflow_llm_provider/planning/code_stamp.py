"""Stamps a steps function, or a pydantic model's validators. No rendering can show what such code does.

The stamp has a hash for the code itself, and one for each name that it uses, so that a refusal can say what changed. It
follows the user's own code and data, and knows a library's only by name. It holds no path, as those differ by worker.
"""

import collections
import contextlib
import datetime
import decimal
import dis
import enum
import fractions
import functools
import hashlib
import importlib
import importlib.util
import inspect
import logging
import marshal
import re
import string
import sys
import sysconfig
import uuid
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any, get_args

import jinja2

log = logging.getLogger(__name__)

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_NEVER_OWN = {*sys.stdlib_module_names, "pydantic", __name__.partition(".")[0]}
_SHOWN_BY_REPR = (
    *(type(None), str, bytes, int, float, complex, range, enum.Enum, uuid.UUID, decimal.Decimal, fractions.Fraction),
    *(datetime.date, datetime.time, datetime.timedelta),
)


class CodeStamp:
    def __init__(self, **roots: object) -> None:
        self.value: dict[str, str] = {}
        # The code that a job names is the user's own, also where it is installed as a package.
        self._packages = {_package_of(getattr(root, "func", root)) for root in roots.values()} - _NEVER_OWN
        #: Holding each value keeps its id from being given to another.
        self._seen: dict[int, object] = {}
        self._name = ""
        self._opaque: set[str] = set()
        for name, root in roots.items():
            self._add(name, root)
        if self._opaque:
            log.info("A change to %s would go unnoticed, since it isn't plain data.", ", ".join(sorted(self._opaque)))

    def _add(self, name: str, value: object) -> None:
        outer, self._name = self._name, name
        text = "\n".join(self._describe(value))
        self._name = outer
        if text:
            both = f"{self.value.get(name, '')}{text}".encode(errors="replace")
            self.value[name] = hashlib.sha256(both).hexdigest()[:12]

    def _describe(self, value: object) -> Iterator[str]:
        if isinstance(value, _SHOWN_BY_REPR):
            yield repr(value)
        elif id(value) in self._seen:
            yield "seen before" if isinstance(value, list | tuple | Mapping) else ""
        else:
            self._seen[id(value)] = value
            contents = self._contents(value)
            yield f"{len(contents)} of {type(value).__name__}"
            for inner in contents:
                yield from self._describe(inner)

    def _contents(self, value: Any) -> list[object]:
        match value:
            case Mapping():
                return [*value.keys(), *value.values()] if isinstance(value, dict) else []
            case list() | tuple() | collections.deque():
                return list(value)
            case set() | frozenset():
                return [sorted(repr(item) for item in value if isinstance(item, (*_SHOWN_BY_REPR, tuple)))]
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case re.Pattern():
                return [value.pattern, value.flags]
            case string.Template():
                return [value.template]
            case jinja2.Template():
                return [_compiled(value.root_render_func.__code__)]
            case PurePath():
                return [value.name]
            case ModuleType() | logging.Logger():
                return []
            case FunctionType() if self._is_own(value):
                return self._contents_of_function(value)
            case type() if self._is_own(value):
                return self._contents_of_class(value)
        if inspect.ismethod(value):
            return [value.__func__, value.__self__]
        if self._is_own(type(value)):
            slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()) if name[0] != "_"]
            return [type(value), getattr(value, "__dict__", None), *(getattr(value, name, None) for name in slots)]
        if not callable(value) and not get_args(value):
            self._opaque.add(self._name)
        wrapped = [getattr(value, name, None) for name in ("__wrapped__", "fget")] if callable(value) else []
        return [getattr(value, "__qualname__", None), *get_args(value), *wrapped]

    def _contents_of_function(self, function: FunctionType) -> list[object]:
        codes = list(_with_inner(function.__code__))
        names = sorted({name for code in codes for name in code.co_names if not name.startswith("__")})
        used = [(name, function.__globals__[name]) for name in names if name in function.__globals__]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It has no value yet.
                used.append((name, cell.cell_contents))
        modules = [value for _, value in used if isinstance(value, ModuleType)] + list(self._imported(codes))
        for module in filter(self._is_own, modules):  # This also takes the modules that are added meanwhile.
            found = [(name, vars(module)[name]) for name in names if name in vars(module)]
            modules += [value for _, value in found if isinstance(value, ModuleType) and value not in modules]
            used += found
        for name, value in used:
            if id(value) not in self._seen or isinstance(value, _SHOWN_BY_REPR):
                self._add(name, value)
        return [_source(function) or _compiled(function.__code__), function.__defaults__, function.__kwdefaults__]

    def _contents_of_class(self, kind: type) -> list[object]:
        members = {
            name: getattr(value, "__func__", getattr(value, "fget", value)) for name, value in vars(kind).items()
        }
        own = [
            value
            for name, value in members.items()
            if isinstance(value, FunctionType)
            or not (name.startswith(("_", "model_")) or inspect.isdatadescriptor(value))
        ]
        fields = [field.annotation for field in getattr(kind, "model_fields", {}).values()]
        return [_source(kind), *own, *fields, *kind.__bases__]

    def _imported(self, codes: list[CodeType]) -> Iterator[ModuleType]:
        """Import the user's own modules that a function imports inside itself, as Dag files are advised to."""
        names = {step.argval for code in codes for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"}
        for name in sorted(names):
            with contextlib.suppress(Exception):  # The function will meet that error itself.
                package = name.partition(".")[0]
                found = importlib.util.find_spec(package)
                if found and self._is_own_file(package, found.origin or ""):
                    yield importlib.import_module(name)

    def _is_own(self, code: object) -> bool:
        module = code if isinstance(code, ModuleType) else sys.modules.get(getattr(code, "__module__", None) or "")
        return self._is_own_file(_package_of(code), getattr(module, "__file__", None) or "")

    def _is_own_file(self, package: str, file: str) -> bool:
        return package in self._packages or not (package in _NEVER_OWN or file.startswith(_LIBRARIES))


def _package_of(code: object) -> str:
    name = code.__name__ if isinstance(code, ModuleType) else getattr(code, "__module__", None) or "builtins"
    return str(name).partition(".")[0]


def _source(code: FunctionType | type) -> str | None:
    """Return None if it has no file, as in a notebook. A decorated function's own source is wanted, not the wrapped."""
    try:
        return inspect.getsource(code.__code__ if isinstance(code, FunctionType) else code)
    except (OSError, TypeError):
        return None


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _with_inner(inner)


def _compiled(code: CodeType) -> bytes:
    plain = [
        (
            each.co_code,
            each.co_names,
            [value for value in each.co_consts if not isinstance(value, CodeType | frozenset)],
        )
        for each in _with_inner(code)
    ]
    return marshal.dumps(plain, 2)
