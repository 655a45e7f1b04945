"""Stamps the user's code that decides results in ways that no first request shows.

That is a steps function, and a pydantic model. An equal stamp proves that such code would do the same again, if the
files that it read are unchanged too. Any other stamp proves nothing, and the rows are then replayed.
"""

import builtins
import contextlib
import copyreg
import dis
import functools
import hashlib
import importlib.util
import logging
import os
import sys
import threading
import types
from asyncio import Lock, Semaphore
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from airflow_llm_provider.modes.options import ModeOptions
from airflow_llm_provider.modes.reads import is_installed, listen, reads_unchanged

__all__ = ["UNPROVEN", "code_stamp", "reads_unchanged"]

UNPROVEN = "unproven-"

_OPAQUE = {"ctypes", "dbm", "gc", "importlib", "inspect", "pkgutil", "random", "_random", "secrets", "shelve"}
# These libraries open files and sockets only through Python, where that is seen. Any other may do so unseen.
_SEEN_THROUGH = {
    *(sys.stdlib_module_names - _OPAQUE),
    *("airflow_llm_provider", "annotated_types", "jinja2", "markupsafe", "msgspec", "pydantic", "pydantic_core"),
    *("typing_extensions", "yaml"),
}
# Code that uses one of these names can reach any value, or asks the clock, chance or the disk without opening a file.
_UNSEEN = {
    *("__builtins__", "__globals__", "__import__", "_getframe", "argv", "eval", "exec", "globals", "modules", "stdin"),
    *("gmtime", "localtime", "now", "time", "time_ns", "today", "utcnow", "urandom", "uuid1", "uuid4"),
    *("access", "exists", "getmtime", "getsize", "is_dir", "is_file", "isdir", "isfile", "lstat", "readlink", "stat"),
    *("absolute", "abspath", "cwd", "getcwd", "gethostname", "getpid", "realpath", "resolve", "uname"),
}
_ENVIRONMENT = {"environ", "environb", "expanduser", "expandvars", "getenv", "getenvb", "home"}
_PLAIN = {type(None), bool, int, float, complex, str, bytes, type(...)}
_WITHOUT_EFFECT = (logging.Logger, Lock, Semaphore, threading.Semaphore, type(threading.Lock()))
_BOOKKEEPING = (
    *("__builtins__", "__cached__", "__file__", "__loader__", "__name__", "__package__", "__path__", "__spec__"),
    *("__module__", "__pydantic_", "__signature__", "__slotnames__", "__warningregistry__", "_abc_"),
)
_MOST_VALUES = 2_000_000


class _Unseen(Exception):
    """The code can reach something that no stamp could cover."""


def code_stamp(options: ModeOptions) -> str:
    """Return "" if the job has no such code. Take it before any row runs, because code may change its own values.

    It starts with ``UNPROVEN`` if the code can reach something that can't be seen. It then covers all the rest, and so
    still tells apart the versions that a group's workers may have.
    """
    if not (roots := options.user_code):
        return ""
    listen()
    stamp = _Stamp(roots)
    stamp.add([sys.version_info[:3], _libraries(), *roots])
    if options.steps:  # No prepared request shows these.
        stamp.add([options.system, options.prompt_vars])
    return stamp.finish()


def _libraries() -> list[str]:
    """List the installed packages' records, whose names hold their versions."""
    folders = (folder for folder in sys.path if os.path.isdir(folder) and os.access(folder, os.R_OK))
    return sorted({name for each in folders for name in os.listdir(each) if name.endswith((".dist-info", ".egg-info"))})


class _Stamp:
    """A hash of values, and of all that they lead to."""

    def __init__(self, roots: Iterable[object]) -> None:
        # The code that a job names is the user's own, also where it is installed as a package.
        named = {str(getattr(getattr(root, "func", root), "__module__", "")).partition(".")[0] for root in roots}
        self._own_packages = named - _SEEN_THROUGH
        self._hash = hashlib.sha256()
        #: Each value with its number. Holding the value keeps its id from being given to another.
        self._seen: dict[int, tuple[int, object]] = {}
        self._names: set[str] = set()
        self._files: set[str] = set()
        self._left = _MOST_VALUES
        self._sees_all = True

    def finish(self) -> str:
        with self._looking():
            self.add(sorted(hashlib.sha256(Path(file).read_bytes()).digest() for file in self._files))
        if self._names & _UNSEEN or not self._sees_all:  # What follows differs among workers with the same code.
            return UNPROVEN + self._hash.hexdigest()[:24]
        if self._names & {"__file__", "__path__"}:  # In another folder, the code would open other files.
            self.add(sorted(self._files))
        if self._names & _ENVIRONMENT:
            self.add(sorted(os.environ.items()))
        return ("" if self._sees_all else UNPROVEN) + self._hash.hexdigest()[:24]

    def add(self, value: object) -> None:
        waiting = [value]
        while waiting:
            value = waiting.pop()
            if (left := self._left - 1) < 0:
                self._sees_all = False
                return
            self._left = left
            if type(value) in _PLAIN:  # repr refuses a very long number.
                text = hex(value) if type(value) is int and value.bit_length() > 2000 else repr(value)
            elif id(value) in self._seen:
                text = f"#{self._seen[id(value)][0]}"
            else:
                if type(value) not in (tuple, frozenset):  # Whether equal constants are one object is up to Python.
                    self._seen[id(value)] = len(self._seen), value
                contents = []
                with self._looking():
                    contents = self._contents(value)
                waiting += contents
                text = f"{type(value).__name__} of {len(contents)}"
            self._hash.update(f"{text}\n".encode())

    @contextlib.contextmanager
    def _looking(self) -> Iterator[None]:
        """Looking into the user's objects runs their code, which may raise anything."""
        try:
            yield
        except Exception:
            self._sees_all = False

    def _contents(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind in (list, tuple):
            return list(value)
        if kind in (dict, types.MappingProxyType):
            return [*value.keys(), *value.values()]
        if kind in (set, frozenset):
            return sorted(value, key=repr)
        if value is os.environ:
            self._names.add("environ")
            return []
        match value:
            case types.ModuleType():
                return [_members(value)] if self._is_own(value.__name__, vars(value)) else [value.__name__]
            case types.FunctionType():
                return self._of_function(value)
            case types.CodeType():
                return [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable]
            case type():
                return self._of_class(value)
            case types.MethodType() | classmethod() | staticmethod():
                return [value.__func__, getattr(value, "__self__", None)]
            case types.BuiltinFunctionType():
                self._names.add(value.__name__)
                return [value.__name__, value.__self__]
            case property():
                return [value.fget, value.fset]
            case functools.cached_property():
                return [value.func]
            case types.GetSetDescriptorType() | types.MemberDescriptorType():
                return [value.__name__]
        return [] if isinstance(value, _WITHOUT_EFFECT) else self._of_object(value)

    def _of_object(self, value: Any) -> list[Any]:
        """Take an object apart as pickle does. One that holds a file or a connection raises an error."""
        if hasattr(value, "cache_info") and value.cache_info().currsize:
            raise _Unseen
        # An object may leave some of its values out of a pickle.
        own = getattr(value, "__dict__", {}) if self._is_own(type(value).__module__) else None
        reduce = copyreg.dispatch_table.get(type(value))
        parts = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(parts, str):
            parts = (parts,)
        listed = [list(part) if isinstance(part, Iterator) else part for part in parts]
        return [type(value), own and _members(value), getattr(value, "__wrapped__", None), *listed]

    def _of_function(self, function: types.FunctionType) -> list[Any]:
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        held = [function.__qualname__, cells, function.__defaults__, function.__kwdefaults__, _members(function)]
        scope = function.__globals__
        if not self._is_own(scope.get("__name__") or "", scope):
            self._names.add(function.__name__)
            return [scope["__name__"], *held] if "<locals>" in function.__code__.co_qualname else held[:1]
        codes = list(_with_inner(function.__code__))
        names = sorted({name for code in codes for name in code.co_names} - {"__name__"})
        self._names.update(names)
        if "getattr" in names:
            self._names.update(text for code in codes for text in code.co_consts if isinstance(text, str))
        used = {name: scope.get(name, vars(builtins).get(name)) for name in names}
        imported = []
        for each in (each for code in codes for each in _imports(code)):
            with self._looking():
                imported.append(self._imported(*each, scope.get("__package__")))
        return [function.__code__, used, imported, *held]

    def _of_class(self, kind: type) -> list[Any]:
        if not self._is_own(kind.__module__):
            return [kind.__module__, kind.__qualname__]
        schema = vars(kind).get("__pydantic_core_schema__")
        return [kind.__qualname__, type(kind), kind.__bases__, _members(kind), _without_addresses(schema)]

    def _imported(self, name: str, members: tuple[str, ...], package: str | None) -> object:
        """Import now what a function imports inside itself, as Dag files are advised to."""
        name = importlib.util.resolve_name(name, package)
        top = name.partition(".")[0]
        if not (found := sys.modules[top].__spec__ if top in sys.modules else importlib.util.find_spec(top)):
            return None
        place = found.origin or next(iter(found.submodule_search_locations or ()), "")
        if not self._is_own(top, {"__file__": place if os.path.isfile(place) or is_installed(place) else None}):
            return name
        return [__import__(name, fromlist=members), sys.modules[top]]

    def _is_own(self, module: str, scope: dict[str, Any] | None = None) -> bool:
        """Say whether a module is the user's, and take note of its file. Otherwise it is a library's."""
        if scope is None:
            scope = vars(sys.modules[module]) if module in sys.modules else {}
        package, file = module.partition(".")[0], scope.get("__file__")
        is_library = is_installed(file) if file and os.path.isabs(file) else package in sys.stdlib_module_names
        if package == __name__.partition(".")[0] or (is_library and package not in self._own_packages):
            if package not in _SEEN_THROUGH:
                raise _Unseen
            return False
        if file and not file.endswith(".py"):
            raise _Unseen
        self._files.update([file] if file else ())
        return True


def _members(holder: object) -> dict[str, Any]:
    return {name: value for name, value in vars(holder).items() if not name.startswith(_BOOKKEEPING)}


def _without_addresses(schema: Any) -> Any:
    """Copy a pydantic model's core schema, which has all its checks, without the references that hold an ``id``."""
    if type(schema) is dict:
        skipped = ("ref", "schema_ref", "metadata") if isinstance(schema.get("type"), str) else ()
        return {name: _without_addresses(inner) for name, inner in schema.items() if name not in skipped}
    return list(map(_without_addresses, schema)) if type(schema) in (list, tuple) else schema


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _with_inner(inner)


def _imports(code: types.CodeType) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield the module and the names of each import statement. The two values before it are its level and names."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            yield "." * level.argval + step.argval, names.argval or ()
