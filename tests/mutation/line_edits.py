"""Operators that change an existing line of either script."""

import ast

from tests.mutation.editor import list_names

INTERCHANGEABLE_STRINGS = (
    ("relu", "tanh", "elu", "selu", "sigmoid", "gelu"),
    ("val_loss", "loss", "val_accuracy", "accuracy"),
    ("mse", "mae", "huber", "log_cosh"),
    ("binary_crossentropy", "binary_focal_crossentropy"),
    ("none", "mean", "sum"),
)
INTERCHANGEABLE_OPERATORS = (
    (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Pow),
    (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq),
)


def list_mutable_nodes(editor, node_type):
    """Return the nodes of `node_type`, except in seeding, loading and printing calls."""
    protected = {
        child
        for node in editor.list_nodes((ast.Expr, ast.Call))
        if ast.unparse(node).split("(")[0].endswith(("seed", "print", "load_samples"))
        for child in ast.walk(node)
    }
    return [node for node in editor.list_nodes(node_type) if node not in protected]


def _list_alternatives(value, groups):
    return [other for group in groups if value in group for other in group if other != value]


def change_constant(editor):
    node = editor.choose_one(list_mutable_nodes(editor, ast.Constant))
    match value := node.value:
        case bool():
            alternatives = [not value]
        case int():
            alternatives = [value - 1, value + 1, value + 2, value * 2, value // 2]
        case float():
            factors = (0, 0.1, 0.5, 0.9, 0.99, 1.01, 1.1, 2, 10)
            alternatives = [round((value or 1.0) * factor, 8) for factor in factors]
        case _:
            alternatives = _list_alternatives(value, INTERCHANGEABLE_STRINGS)
    node.value = editor.choose_one(alternatives)


def change_operator(editor):
    node = editor.choose_one(list_mutable_nodes(editor, (ast.BinOp, ast.AugAssign, ast.Compare)))
    current = node.ops[0] if isinstance(node, ast.Compare) else node.op
    operator = editor.choose_one(_list_alternatives(type(current), INTERCHANGEABLE_OPERATORS))()
    if isinstance(node, ast.Compare):
        node.ops[0] = operator
    else:
        node.op = operator


def change_variable(editor):
    """Read another variable whose name shares a word, such as `x_train` for `x_val`."""
    nodes = list_mutable_nodes(editor, ast.Name)
    node = editor.choose_one(node for node in nodes if isinstance(node.ctx, ast.Load))
    words = set(node.id.split("_"))
    names = list_names([editor.tree], ast.Store)
    node.id = editor.choose_one(name for name in names if words.intersection(name.split("_")))


def drop_argument(editor):
    """Remove an argument of a call, or an element of a list."""
    sequences = [node.elts for node in list_mutable_nodes(editor, ast.List)]
    for call in list_mutable_nodes(editor, ast.Call):
        sequences += [call.keywords, call.args]
    sequence, node = editor.choose_one((nodes, node) for nodes in sequences for node in nodes)
    sequence.remove(node)


def drop_operation(editor):
    """Replace a call or a binary operation with an operand, such as `x.clone()` with `x`."""
    node = editor.choose_one(list_mutable_nodes(editor, (ast.Call, ast.BinOp)))
    if isinstance(node, ast.BinOp):
        operands = [node.left, node.right]
    else:
        operands = node.args or ([node.func.value] if isinstance(node.func, ast.Attribute) else [])
    editor.replace_node(node, editor.choose_one(operands))


def drop_statement(editor):
    statements = list_mutable_nodes(editor, (ast.Expr, ast.Assign, ast.AugAssign, ast.If))
    editor.replace_node(editor.choose_one(statements), ast.Pass())


def swap_statements(editor):
    """Swap adjacent statements of a loop. Outside loops, that could reorder initializer draws."""
    body = editor.choose_one(editor.list_nodes(ast.For)).body
    index = editor.choose_one(range(len(body) - 1))
    body[index], body[index + 1] = body[index + 1], body[index]
