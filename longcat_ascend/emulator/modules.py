"""Make up modules that are absent here, and adjust others as they are imported."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

Adjustment = Callable[[Any], None]
_adjustments: dict[str, list[Adjustment]] = {}


def invent(name: str, **attributes: Any) -> types.ModuleType:
    """Put a module, and any missing parents, in sys.modules."""
    made = sys.modules[name] = types.ModuleType(name)
    vars(made).update(attributes, __path__=[], __spec__=importlib.machinery.ModuleSpec(name, None))
    parent, _, leaf = name.rpartition(".")
    if parent:
        setattr(sys.modules.get(parent) or invent(parent), leaf, made)
    return made


def unemulated(name: str) -> Callable[..., NoReturn]:
    def fail(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{name} is not emulated")

    return fail


def placeholders(owner: str, prefixes: tuple[str, ...] = ("",)) -> Callable[[str], Callable[..., NoReturn]]:
    """A module's __getattr__, under which names with these prefixes can be imported but not called."""

    def lookup(name: str) -> Callable[..., NoReturn]:
        if name.startswith("__") or not name.startswith(prefixes):
            raise AttributeError(f"the emulated {owner} has no attribute {name!r}")
        return unemulated(f"{owner}.{name}")

    return lookup


def after_import(name: str) -> Callable[[Adjustment], Adjustment]:
    """Decorate a function to be called with the module `name`, should that ever be imported."""
    _require_source(name)

    def register(adjustment: Adjustment) -> Adjustment:
        _adjustments.setdefault(name, []).append(adjustment)
        if name in sys.modules:
            adjustment(sys.modules[name])
        return adjustment

    return register


def _require_source(name: str) -> None:
    """A hook on a module that has moved would silently never run. This looks for it without importing it."""
    package, *parts = name.split(".")
    spec = importlib.util.find_spec(package)
    if spec and spec.origin and parts:
        path = Path(spec.origin).parent.joinpath(*parts)
        if not (path.is_dir() or path.with_suffix(".py").is_file()):
            raise ImportError(f"the emulator adjusts {name}, which this release of {package} does not have")


def override(owner: Any, **attributes: Any) -> None:
    """Replace attributes. One that upstream has renamed is an error, where an assignment would have no effect."""
    for name, value in attributes.items():
        if not hasattr(owner, name):
            raise ImportError(f"the emulator replaces {owner.__name__}.{name}, which this release does not have")
        setattr(owner, name, value)


class _AdjustingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        for adjustment in _adjustments[self.name]:
            adjustment(module)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _adjustments else None
        if spec and spec.origin:
            spec.loader = _AdjustingLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())
