"""The local files that a rule imports, found without running any of them."""

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path


def is_relative(file: Path) -> bool:
    """Whether the file has a relative import, and so runs only as part of a package."""
    return any(base for base, _ in _imports(file))


def root_of(file: Path) -> Path:
    """The folder above all that the file's relative imports reach, which is itself no package."""
    if not is_relative(file):
        return file.parent
    bases = [base for each in sources([file], []) for base, _ in _imports(each) if base]
    top = min(bases, key=lambda base: len(base.parts))
    return next((f for f in (top, *top.parents) if not (f / "__init__.py").is_file()), top)


def sources(files: Sequence[Path], folders: Sequence[Path]) -> set[Path]:
    """These files and all that they import, relatively or from one of `folders`."""
    found = list(files)
    for file in found:  # It grows on the way.
        for base, name in _imports(file):
            near = {each for place in ([base] if base else folders) for each in module(place, name)}
            found += (near | set(_initialisers(file, base) if base else ())).difference(found)
    return set(found)


def module(folder: Path, name: str) -> list[Path]:
    """The source of a module, or of a whole package but for its hidden folders."""
    return [
        file
        for file in (folder / f"{name}.py", *(folder / name).rglob("*.py"))
        if file.is_file() and not any(part[0] == "." for part in file.relative_to(folder).parts)
    ]


def _initialisers(file: Path, base: Path) -> Iterator[Path]:
    """Those of the packages round a file, which run before it does."""
    for folder in file.parents:
        if (folder / "__init__.py").is_file():
            yield folder / "__init__.py"
        elif base.is_relative_to(folder):
            return


def _imports(file: Path) -> Iterator[tuple[Path | None, str]]:
    """The first name of each import, with the folder that it starts from if it is relative."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return  # The rule's own check reports it, with the line.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, whole = getattr(node, "level", 0), getattr(node, "module", None)
            base = file.parents[min(level, len(file.parents)) - 1] if level else None
            for name in [whole] if whole else [alias.name for alias in node.names]:
                yield base, name.partition(".")[0]
