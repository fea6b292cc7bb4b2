"""Finds the function that `file.py:name` or `module:name` refers to."""

import ast
import importlib
import importlib.util
import symtable
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from actors.rewards.rules import builtin, imports

_PACKAGE = "rule_folder"


def load(reference: str) -> Callable[..., Any]:
    """Import the function. This runs user code and extends `sys.path`, so no check does."""
    place, _, name = reference.rpartition(":")
    sys.path.append(str(Path.cwd()))
    is_file = place.endswith(".py")
    module = _run_file(Path(place).resolve()) if is_file else importlib.import_module(place)
    function: Callable[..., Any] = attrgetter(name)(module)
    return function


def problem(reference: str) -> str | None:
    """Why `load` would fail, as far as that shows without running any of the code."""
    place, _, name = reference.rpartition(":")
    if not place or not name:
        rules = ", ".join(builtin.RULES)
        return f"needs file.py:name, module:name or a built-in rule ({rules}), not {reference!r}"
    if place.endswith(".py"):
        if not Path(place).is_file():
            return f"there is no file {place}"
        return _definition_problem(Path(place), name)
    if (spec := _find_module(place)) is None:
        return f"there is no module {place!r}. Install it, or name a file as file.py:{name}"
    if spec.origin and spec.origin.endswith(".py"):
        return _definition_problem(Path(spec.origin), name)
    return None


def _run_file(path: Path) -> ModuleType:
    # As for a script: its neighbours can be imported, and pickle can find what it defines.
    sys.path.insert(0, str(path.parent))
    name = f"rule_{path.stem}" if path.stem in sys.modules else path.stem
    if imports.is_relative(path):
        name = f"{_import_package(path)}.{path.stem.replace('.', '_')}"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _import_package(path: Path) -> str:
    """Import the file's folder, under a name of ours: its own may be taken, as `math` is."""
    root = imports.root_of(path)
    sys.path.append(str(root))  # A package may import itself by its own name too.
    package = _PACKAGE
    while package in sys.modules:  # Inline rules share a process.
        package += "_"
    spec = ModuleSpec(package, None)
    spec.submodule_search_locations = [str(root)]
    sys.modules[package] = importlib.util.module_from_spec(spec)
    name = ".".join([package, *path.parent.relative_to(root).parts])
    importlib.import_module(name)
    return name


def _find_module(name: str) -> ModuleSpec | None:
    """Like `importlib.util.find_spec`, which would import the parent packages."""
    top, *rest = parts = name.split(".")
    if not all(parts):
        return None
    spec = importlib.util.find_spec(top) or PathFinder.find_spec(top, [str(Path.cwd())])
    for part in rest:
        if spec is None:
            break
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
    return spec


def _definition_problem(path: Path, name: str) -> str | None:
    try:
        tree = ast.parse(path.read_bytes(), str(path))
        symbols = symtable.symtable(ast.unparse(tree), str(path), "exec").get_symbols()
    except SyntaxError as error:
        return f"{path} line {error.lineno} is not valid Python: {error.msg}"
    except (OSError, ValueError) as error:
        return f"cannot read {path}: {error}"
    defined = {symbol.get_name() for symbol in symbols if symbol.is_local()}
    has_star = any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(tree))
    if has_star or defined & {name.partition(".")[0], "__getattr__"}:
        return None
    functions = [symbol.get_name() for symbol in symbols if symbol.is_namespace()]
    return f"{path} does not define {name!r}. It defines {functions}"
