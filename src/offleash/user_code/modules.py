"""Running a user's file so that it can import the files beside it, but not another folder's.

Each folder becomes a package with a unique name, and `sys.path` is never changed.
"""

import builtins
import importlib
import importlib.util
import re
import sys
from collections.abc import Mapping, Sequence
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from offleash.records.seeds import digest

_PREFIX = "offleash_user_"
_RELATIVE_IMPORT = re.compile(rb"^[ \t]*from[ \t]+\.", re.MULTILINE)
_INSTALLED = ("site-packages", "dist-packages")


def run_file(path: Path) -> ModuleType:
    """Run the file afresh, and return it as a module."""
    importlib.invalidate_caches()
    package = _package_for(path.parent)
    _forget_edited_modules()
    # Its packages' `__init__.py` may import a whole trainer, so they are run only for a relative import.
    if _RELATIVE_IMPORT.search(path.read_bytes()):
        root = _root_of(path.parent)
        package = ".".join((_package_for(root), *path.parent.relative_to(root).parts))
        importlib.import_module(package)  # First, since it may import this very file.
    name = f"{package}.{path.stem.replace('.', '_')}"
    loader = _Loader(name, str(path))
    spec = ModuleSpec(name, loader, origin=str(path))
    spec.has_location = True
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def is_loaded_from_file(module: str | None) -> bool:
    return (module or "").startswith(_PREFIX)


def _root_of(folder: Path) -> Path:
    """Return the parent of the outermost package that holds the folder, or else the folder's own parent."""
    while folder != folder.parent and (folder.parent / "__init__.py").is_file():
        folder = folder.parent
    return folder if "." in folder.name else folder.parent


def _forget_edited_modules() -> None:
    """Drop all user modules if one has been edited since its import, as can happen in a notebook."""
    own = {name: module.__loader__ for name, module in list(sys.modules.items()) if name.startswith(_PREFIX)}
    loaders = {name: loader for name, loader in own.items() if isinstance(loader, _Loader)}
    if any(loader.is_outdated() for loader in loaders.values()):
        for name in loaders:
            del sys.modules[name]


def _package_for(folder: Path) -> str:
    name = f"{_PREFIX}{digest(str(folder))}"
    if name not in sys.modules:
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[name] = importlib.util.module_from_spec(spec)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    return name


class _Loader(SourceFileLoader):
    _source: bytes | None = None

    def get_code(self, fullname: str) -> CodeType:
        # Cached bytecode would hide an edit that keeps the file's size and is made within a second.
        self._source = self.get_data(self.path)
        return self.source_to_code(self._source, self.path)

    def is_outdated(self) -> bool:
        path = Path(self.path)
        return path.is_file() and path.read_bytes() != self._source

    def exec_module(self, module: ModuleType) -> None:
        # The module keeps this `__import__`, so it also serves an import inside a function that is called later.
        folder = Path(self.path).parent
        own = Path(sys.modules[self.name.partition(".")[0]].__path__[0])
        folders = tuple(dict.fromkeys((folder, own, *_package_root(folder))))
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": partial(_import, folders)}
        super().exec_module(module)


class _Finder:
    """Locates user modules as Python would, and loads them with `_Loader`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(_PREFIX) and path else None
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.origin)
        return spec


_FINDER = _Finder()


def _package_root(folder: Path) -> list[Path]:
    """Return the folder that holds this one's package, if any, so that a file can import the package by name."""
    return [_root_of(folder)] if (folder / "__init__.py").is_file() else []


def _import(
    folders: tuple[Path, ...],
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    first = name.partition(".")[0]
    folder = None if level else _folder_with(first, folders, (globals or {}).get("__file__"))
    if folder is None:
        return builtins.__import__(name, globals, locals, fromlist or (), level)
    package = _package_for(folder)
    module = builtins.__import__(f"{package}.{name}", globals, locals, fromlist or ())
    return module if fromlist else sys.modules[f"{package}.{first}"]


@cache
def _folder_with(name: str, folders: tuple[Path, ...], importer: str | None) -> Path | None:
    """Return the user's folder that has the module, unless the standard library or an installed package does."""
    if name in sys.stdlib_module_names:
        return None
    for folder in folders:
        beside = PathFinder.find_spec(name, [str(folder)])
        if beside is None or (importer and beside.origin == importer):
            continue
        elsewhere = (
            getattr(sys.modules[name], "__spec__", None)
            if name in sys.modules
            else importlib.util.find_spec(name)
        )
        if elsewhere is None:
            return folder
        # If the user's own program can import this very file, both must share one copy of it.
        origin = Path(elsewhere.origin or "")
        installed = any(part in _INSTALLED for part in origin.parts)
        return (
            None if installed or beside.origin is None or origin.resolve() == Path(beside.origin) else folder
        )
    return None
