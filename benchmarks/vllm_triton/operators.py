"""The mutation operators. Each takes a node of the AST and yields what may stand in its place."""

import ast
import copy
import difflib

OPERATORS = {
    ast.Lt: (ast.LtE, ast.GtE),
    ast.LtE: (ast.Lt, ast.Gt),
    ast.Gt: (ast.GtE, ast.LtE),
    ast.GtE: (ast.Gt, ast.Lt),
    ast.Eq: (ast.NotEq,),
    ast.NotEq: (ast.Eq,),
    ast.Add: (ast.Sub,),
    ast.Sub: (ast.Add,),
    ast.Mult: (ast.FloorDiv,),
    ast.FloorDiv: (ast.Mult,),
    ast.Div: (ast.Mult,),
    ast.Mod: (ast.FloorDiv,),
    ast.And: (ast.Or,),
    ast.Or: (ast.And,),
    ast.BitAnd: (ast.BitOr,),
    ast.BitOr: (ast.BitAnd,),
}
OPPOSITES = {"min": "max", "max": "min", "minimum": "maximum", "maximum": "minimum"}
LEAST_LIKENESS = 0.8  # of two names, by difflib's ratio


def _with(node, **fields):
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def comparison(node, names):
    if isinstance(node, ast.Compare):
        for other in OPERATORS.get(type(node.ops[0]), ()):
            yield _with(node, ops=[other(), *node.ops[1:]])


def arithmetic_or_logic(node, names):
    if isinstance(node, (ast.BinOp, ast.AugAssign, ast.BoolOp)):
        for other in OPERATORS.get(type(node.op), ()):
            yield _with(node, op=other())


def off_by_one(node, names):
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        yield ast.Constant(node.value + 1)
        yield ast.Constant(node.value - 1)


def min_or_max(node, names):
    if isinstance(node, ast.Attribute) and node.attr in OPPOSITES:
        yield _with(node, attr=OPPOSITES[node.attr])
    if isinstance(node, ast.Name) and node.id in OPPOSITES:
        yield _with(node, id=OPPOSITES[node.id])


def dropped_mask(node, names):
    if isinstance(node, ast.Call) and any(each.arg == "mask" for each in node.keywords):
        yield _with(node, keywords=[each for each in node.keywords if each.arg not in ("mask", "other")])


def dropped_statement(node, names):
    """But not one that first binds a name or returns a value, without which the code could not even run."""
    is_call = isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
    rebinds = isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) in names
    if is_call or rebinds or isinstance(node, ast.AugAssign) or (isinstance(node, ast.Return) and not node.value):
        yield ast.Pass()


def similar_name(node, names):
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id in names:
        for other in difflib.get_close_matches(node.id, names - {node.id}, 1, LEAST_LIKENESS):
            yield _with(node, id=other)


ALL = (comparison, arithmetic_or_logic, off_by_one, min_or_max, dropped_mask, dropped_statement, similar_name)
