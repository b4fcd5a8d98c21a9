"""Checks the rules about the source tree that ruff, mypy and import-linter do not. `make lint` runs it."""

import ast
import graphlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

MAX_FILES_IN_FOLDER = 25
_OF_NAMED_TUPLES = {"_asdict", "_fields", "_replace"}
Modules = dict[str, ast.Module]


def parse(package: Path) -> Modules:
    def name(path: Path) -> str:
        return ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")

    return {name(path): ast.parse(path.read_text()) for path in sorted(package.rglob("*.py"))}


def import_cycles(modules: Modules) -> Iterator[str]:
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    graph: dict[str, set[str]] = defaultdict(set)
    for name, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module:
                members = {f"{node.module}.{alias.name}" for alias in node.names}
                graph[name] |= {member if member in modules else node.module for member in members}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"These modules import each other: {' -> '.join(reversed(error.args[1]))}."


def private_accesses(modules: Modules) -> Iterator[str]:
    """A name with an underscore belongs to its module, and through `self` to its class hierarchy."""
    defined = {name: _private_names(tree) for name, tree in modules.items()}
    ours = set().union(*defined.values()) - _OF_NAMED_TUPLES
    for name, tree in modules.items():
        for node in ast.walk(tree):
            for used in _names_reached(node, modules):
                if used in ours - defined[name] or (isinstance(node, ast.ImportFrom) and used in ours):
                    yield f"{name}, line {node.lineno}: {used} is private to another module."


def repeated_class_names(modules: Modules) -> Iterator[str]:
    places = defaultdict(list)
    for name, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(name)
    for class_name, names in places.items():
        if len(names) > 1:
            yield f"The class name {class_name} is defined in {' and '.join(names)}."


def crowded_folders(package: Path) -> Iterator[str]:
    for folder in sorted({path.parent for path in package.rglob("*.py")}):
        if (count := len(list(folder.glob("*.py")))) > MAX_FILES_IN_FOLDER:
            yield f"{folder} has {count} modules, and may have {MAX_FILES_IN_FOLDER}."


def _private_names(tree: ast.Module) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and _is_own(node.value):
            names.add(node.attr)
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def _names_reached(node: ast.AST, modules: Modules) -> list[str]:
    """The names that `node` takes from another module, or from an object other than `self`."""
    match node:
        case ast.ImportFrom(module=module, names=aliases) if module in modules:
            return [alias.name for alias in aliases]
        case ast.Attribute(value=owner, attr=name) if not _is_own(owner):
            return [name]
        case ast.Call(func=ast.Name("getattr" | "hasattr" | "setattr"), args=[owner, ast.Constant(str(name)), *_]):
            return [] if _is_own(owner) else [name]
    return []


def _is_own(owner: ast.expr) -> bool:
    match owner:
        case ast.Name("self" | "cls") | ast.Call(func=ast.Name("super")):
            return True
    return False


def faults(package: Path) -> list[str]:
    modules = parse(package)
    checks = (import_cycles, private_accesses, repeated_class_names)
    return [*(fault for check in checks for fault in check(modules)), *crowded_folders(package)]


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]))) or None)
