"""Cuts a function out of its module, with what it refers to, as code that runs without attncheck."""

from __future__ import annotations

import ast
import inspect
import os
import sys
import sysconfig
import textwrap
from collections.abc import Callable
from typing import Any


def is_installed(path: str) -> bool:
    """Whether a path belongs to Python or a library, and not to the user's own code."""
    return "-packages" in path or path.startswith(
        (sysconfig.get_path("stdlib"), os.path.dirname(sys.executable) + os.sep)
    )


def standalone_source(
    function: Callable[..., Any], setup: Callable[[], object] | None = None, ran: set[int] | None = None
) -> tuple[str, str]:
    """The code and the function's name; both empty if there is no source. Keeps only branches that `ran`."""
    function = inspect.unwrap(function)
    try:
        module = ast.parse("".join(inspect.findsource(function)[0]))
        own = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return "", ""
    if not isinstance(own, ast.FunctionDef) or function.__closure__:
        return "", ""
    ast.increment_lineno(own, function.__code__.co_firstlineno - 1)

    definitions = {name: node for node in module.body for name in _defined_by(node)} | {own.name: own}
    wanted, kept = [own.name, *([setup.__name__] if setup else [])], {}
    while wanted:
        node = definitions.get(wanted.pop())
        if node is None or node.lineno in kept:
            continue
        lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        kept[node.lineno] = node = _Tidy(ran if ran and ran.intersection(lines) else None).visit(node)
        wanted += [name.id for name in ast.walk(node) if isinstance(name, ast.Name)]
    code = [ast.unparse(node) for _, node in sorted(kept.items())]
    code = [text for text in code if text != "import torch"]
    return "\n".join([*code, *([f"{setup.__name__}()"] if setup else [])]), own.name


def _defined_by(node: ast.stmt) -> list[str]:
    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        return [node.name]
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
    if isinstance(node, ast.Assign):
        return [target.id for target in node.targets if isinstance(target, ast.Name)]
    return []


class _Tidy(ast.NodeTransformer):
    """Drops annotations, docstrings, our own decorator, and the statements that never ran."""

    def __init__(self, ran: set[int] | None) -> None:
        self.ran = ran

    def _ran(self, statements: list[ast.stmt]) -> bool:
        lines = (line for node in statements for line in range(node.lineno, (node.end_lineno or 0) + 1))
        return self.ran is None or not self.ran.isdisjoint(lines)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if ast.get_docstring(node):
            del node.body[0]
        node.returns = None
        node.decorator_list = [d for d in node.decorator_list if "backend" not in ast.unparse(d)]
        if not self._ran(node.body):  # compiled, or called by a tracer: nothing is known of its branches
            return _Tidy(None).generic_visit(node)
        return self.generic_visit(node)

    def generic_visit(self, node: ast.AST) -> ast.AST:
        body = getattr(node, "body", None)
        if isinstance(body, list) and self._ran(body):
            last = max(index for index, statement in enumerate(body) if self._ran([statement]))
            del body[last + 1 :]
        super().generic_visit(node)
        if getattr(node, "body", None) == [] and not isinstance(node, ast.Module):
            node.body = [ast.Pass()]  # type: ignore[attr-defined]
        return node

    def visit_Try(self, node: ast.Try) -> Any:
        if node.finalbody or node.orelse or self._ran([line for handler in node.handlers for line in handler.body]):
            return self.generic_visit(node)
        return self.generic_visit(ast.Module(node.body, [])).body  # type: ignore[attr-defined]

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return node.value and ast.copy_location(ast.Assign([node.target], node.value), node)

    def visit_If(self, node: ast.If) -> Any:
        taken, other = self._ran(node.body), self._ran(node.orelse)
        if taken and (other or any(isinstance(part, ast.Call) for part in ast.walk(node.test))):
            return self.generic_visit(node)
        branch = ast.Module(node.body if taken else node.orelse if other else [], [])
        return self.generic_visit(branch).body  # type: ignore[attr-defined]
