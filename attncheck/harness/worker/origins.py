"""Where a worker's code came from, and which of its environment's own modules the user's folders hide."""

import os
import sys
from collections.abc import Collection, Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple


class Shadow(NamedTuple):
    module: str
    loaded: str
    hidden: str


def folders_of(names: Iterable[str]) -> dict[str, list[str]]:
    """The loaded packages among `names`, by the folder on the path that each was found in."""
    wanted = list(dict.fromkeys(name.partition(".")[0] for name in names))
    found: dict[str, Path] = {}
    for name, _, folder in _outermost_modules():
        found.setdefault(name.partition(".")[0], folder)
    folders: dict[str, list[str]] = {}
    for name in wanted:
        if name in found:
            folders.setdefault(str(found[name]), []).append(name)
    return folders


def shadows(shared: Collection[str]) -> list[Shadow]:
    """Modules that were loaded from one of the `shared` folders, though the environment has a copy of its own."""
    folders = {Path(folder).resolve() for folder in shared}
    own = [entry for entry in sys.path if Path(entry).resolve() not in folders]
    found = []
    for name, file, folder in _outermost_modules():
        other = _find(name, own) if folder in folders else None
        if other and other.origin and Path(other.origin).resolve() != file.resolve():
            found.append(Shadow(name, str(file), other.origin))
    return found


def _outermost_modules() -> Iterator[tuple[str, Path, Path]]:
    """Each module that has a file and no parent with one: its name, that file, and the folder on the path."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    for name, file in files.items():
        top = name.partition(".")[0]
        if not isinstance(file, str) or not os.path.isabs(file) or files.get(name.rpartition(".")[0]):
            continue
        if top in sys.stdlib_module_names or top == "attncheck" or top.startswith("__"):
            continue
        depth = name.count(".") + (Path(file).stem == "__init__")
        yield name, Path(file), Path(file).parents[depth].resolve()


def _find(name: str, path: list[str]) -> ModuleSpec | None:
    *parents, last = name.split(".")
    spec = PathFinder.find_spec(last, [os.path.join(entry, *parents) for entry in path])
    for finder in sys.meta_path:  # an editable install has a finder of its own
        if spec is None and finder is not PathFinder and not parents:
            spec = finder.find_spec(name, None)
    return spec
