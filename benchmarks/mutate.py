"""Makes every small, mechanical change to the functions of a module: one change in each mutant."""

import ast
import copy
from typing import NamedTuple

import ml_dtypes
import numpy as np

OPERATORS = {
    ast.Add: [ast.Sub],
    ast.Sub: [ast.Add],
    ast.Mult: [ast.Add, ast.Div],
    ast.Div: [ast.Mult],
    ast.FloorDiv: [ast.Mod, ast.Mult],
    ast.Mod: [ast.FloorDiv],
    ast.BitAnd: [ast.BitOr],
}
COMPARISONS = {
    ast.Lt: [ast.LtE, ast.Gt],
    ast.LtE: [ast.Lt, ast.GtE],
    ast.Gt: [ast.GtE, ast.Lt],
    ast.GtE: [ast.Gt, ast.LtE],
    ast.Eq: [ast.NotEq],
    ast.NotEq: [ast.Eq, ast.Lt],
    ast.Is: [ast.IsNot],
    ast.IsNot: [ast.Is],
}
CALLS = {
    "max": ["min", "mean"],
    "maximum": ["minimum"],
    "sum": ["mean", "max"],
    "mean": ["sum", "max"],
    "exp": ["exp2"],
    "log2": ["log"],
    "sqrt": ["abs"],
    "abs": ["positive"],
    "ceil": ["floor", "rint"],
    "floor": ["ceil", "rint"],
}


def _through(dtype):
    def narrow(value):
        narrowed = np.asarray(value).astype(dtype).astype(np.asarray(value).dtype)
        return narrowed if isinstance(value, np.ndarray) else narrowed.item()

    return narrow


# What may happen to a value as it is assigned, by its kind.
DAMAGE = {
    "f": {
        "through bfloat16": _through(ml_dtypes.bfloat16),
        "through float16": _through(np.float16),
        "clamped to float16's range": lambda value: np.where(np.isinf(value), value, np.clip(value, -65504, 65504)),
        "flushed below float16's range": lambda value: value * (np.abs(value) >= 2.0**-25),
        "1% too large": lambda value: value * np.float32(1.01),
    },
    "i": {"in int8": _through(np.int8), "in uint8": _through(np.uint8), "in int16": _through(np.int16)},
}


class Mutant(NamedTuple):
    function: str
    line: str  # of the source
    change: str
    code: object

    def load(self, **helpers):
        namespace = {"DAMAGE": DAMAGE, **helpers}
        exec(self.code, namespace)
        return namespace


def _is_named_value(node):
    return isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)


def _wrapped(node, call):
    """The assignment, with its value passed through `call`."""
    wrapped = copy.copy(node)
    wrapped.value = ast.Call(ast.parse(call, mode="eval").body, [node.value], [])
    return wrapped


def _with(node, **fields):
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _replacements(node, kinds):
    """Each as (what changes, the new node)."""
    changed = []
    if isinstance(node, ast.BinOp | ast.AugAssign):
        changed += [_with(node, op=other()) for other in OPERATORS.get(type(node.op), [])]
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub | ast.Mult | ast.Div):
        changed += [node.left, node.right]  # an operand is forgotten
    if isinstance(node, ast.Compare):
        changed += [_with(node, ops=[other(), *node.ops[1:]]) for other in COMPARISONS.get(type(node.ops[0]), [])]
    if isinstance(node, ast.UnaryOp):
        changed.append(node.operand)
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        others = (node.value + 1, node.value - 1) if type(node.value) is int else (node.value * 4, node.value / 4)
        changed += map(ast.Constant, others)
    if isinstance(node, ast.Attribute):
        changed += [_with(node, attr=other) for other in CALLS.get(node.attr, [])]
    if isinstance(node, ast.AugAssign) or (isinstance(node, ast.Assign) and "[" in ast.unparse(node.targets[0])):
        changed.append(ast.Pass())
    for new in changed:
        yield f"{ast.unparse(node)} -> {ast.unparse(new)} (column {node.col_offset})", new
    if _is_named_value(node):
        for how in DAMAGE.get(kind := kinds.get(node.lineno), ()):
            yield f"{node.targets[0].id} {how}", _wrapped(node, f"DAMAGE[{kind!r}][{how!r}]")


def _compiled(tree, replacements):
    class Replace(ast.NodeTransformer):
        def visit(self, node):
            return replacements.get(originals[id(node)]) or self.generic_visit(node)

    duplicate = copy.deepcopy(tree)
    originals = {id(new): id(old) for new, old in zip(ast.walk(duplicate), ast.walk(tree), strict=True)}
    return compile(ast.fix_missing_locations(Replace().visit(duplicate)), "mutant", "exec")


def mutants(source, functions, exercise):
    """`exercise` runs a module's namespace, which shows whether each assignment is of floats or of integers."""
    tree, lines, kinds = ast.parse(source), source.splitlines(), {}
    bodies = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name in functions]

    def noting(line):
        def note(value):
            if isinstance(value, np.ndarray | int):
                kinds[line] = np.asarray(value).dtype.kind
            return value

        return note

    assignments = filter(_is_named_value, (node for body in bodies for node in ast.walk(body)))
    traced = _compiled(tree, {id(node): _wrapped(node, f"noting({node.lineno})") for node in assignments})
    exercise(Mutant("", "", "", traced).load(noting=noting))
    return [
        Mutant(body.name, lines[node.lineno - 1].strip(), change, _compiled(tree, {id(node): new}))
        for body in bodies
        for node in sorted((each for each in ast.walk(body) if hasattr(each, "lineno")), key=lambda each: each.lineno)
        for change, new in _replacements(node, kinds)
    ]
