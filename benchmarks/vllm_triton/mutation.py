"""Every mutant that the operators make of the kernel's functions, numbered in the order of the source."""

import ast
import difflib
import functools
from typing import NamedTuple

from vllm_triton import kernel, operators

CONTEXT = 2  # words on each side of a change


class Mutant(NamedTuple):
    number: int
    operator: str
    file: str
    before: ast.AST
    after: ast.AST

    @property
    def description(self) -> str:
        old, new = ast.unparse(self.before).split(), ast.unparse(self.after).split()
        edits = [each for each in difflib.SequenceMatcher(None, old, new).get_opcodes() if each[0] != "equal"]
        (_, i, _, j, _), (_, _, old_end, _, new_end) = edits[0], edits[-1]
        change = f"{_excerpt(old, i, old_end)} -> {_excerpt(new, j, new_end)}"
        return f"{self.file}:{self.before.lineno}:{self.before.col_offset + 1}: {change}"

    def sources(self) -> dict[str, str]:
        texts, node, new = kernel.sources(), self.before, ast.unparse(self.after)
        lines = texts[self.file].encode().splitlines(keepends=True)  # the AST's columns count bytes
        head = b"".join([*lines[: node.lineno - 1], lines[node.lineno - 1][: node.col_offset]]).decode()
        tail = b"".join([lines[node.end_lineno - 1][node.end_col_offset :], *lines[node.end_lineno :]]).decode()
        return texts | {self.file: head + (f"({new})" if isinstance(node, ast.expr) else new) + tail}


def _excerpt(words, start, end):
    start, end = max(0, start - CONTEXT), min(end + CONTEXT, start + 8)
    return " ".join(["..."] * (start > 0) + words[start:end] + ["..."] * (end < len(words)))


@functools.cache
def every_mutant() -> list[Mutant]:
    mutants = []
    for file, text in kernel.sources().items():
        for function in (each for each in ast.parse(text).body if isinstance(each, ast.FunctionDef)):
            for node, names in _nodes(function.body, {each.arg for each in function.args.args}):
                for operator in operators.ALL:
                    for after in operator(node, names):
                        mutants.append(Mutant(len(mutants), operator.__name__, file, node, after))
    return mutants


def _nodes(block, names):
    """Each node in a block of statements, with the local names that are sure to be bound there."""
    for statement in block:
        if isinstance(statement, (ast.If, ast.While, ast.For)):
            head = statement.iter if isinstance(statement, ast.For) else statement.test
            yield from ((node, names) for node in ast.walk(head))
            inner = names | _bound(statement.target) if isinstance(statement, ast.For) else names
            in_body = yield from _nodes(statement.body, inner)
            in_else = yield from _nodes(statement.orelse, names)
            names = in_body & in_else
        else:
            yield from ((node, names) for node in ast.walk(statement))
            names = names | _bound(statement)
    return names


def _bound(tree):
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
