"""Harmless operators: they restructure a script and preserve its behaviour."""

import ast

from tests.mutation.editor import NotApplicableError, format_block, list_names, parse_expression

SYNONYMS = {
    "model": "net", "optimizer": "opt", "loss": "cost", "epoch": "e", "wait": "bad_epochs",
    "val_loss": "score", "val_accuracy": "acc", "x": "xb", "y": "yb", "stopper": "es",
    "best_loss": "lowest", "best_weights": "snapshot", "train_loader": "batches", "x_val": "X2",
}  # fmt: skip
MIRRORED_OPERATORS = {ast.Lt: ast.Gt, ast.Gt: ast.Lt, ast.GtE: ast.LtE, ast.Eq: ast.Eq}
STOPPER_CLASS = """
class Stopper:
    def __init__(self):
        self.best_loss = float('inf')
        self.best_weights = None
        self.wait = 0
"""


def _list_conditionals(editor):
    return [node for node in editor.list_nodes(ast.If) if "__name__" not in list_names([node.test])]


def _insert_before(editor, statement, code):
    block, index = editor.locate_node(statement)
    block[index:index] = ast.parse(code).body


def _list_assigned_names(editor, statements):
    """Return the names that `statements` assign, except the variables of comprehensions."""
    assignments = [node for root in statements for node in editor.list_nodes(ast.stmt, root)]
    targets = [
        child
        for node in assignments
        for child in ast.iter_child_nodes(node)
        if isinstance(getattr(child, "ctx", None), ast.Store)
    ]
    return list_names(targets, ast.Store)


def _list_inputs(statements, defined):
    """Return the names that `statements` use before assigning them, except those in `defined`.

    Add the names that `statements` always assign to the set `defined`.
    """
    inputs = []
    for statement in statements:
        match statement:
            case ast.Assign(targets, value):
                inputs += [name for name in list_names([value]) if name not in defined]
                defined.update(list_names(targets))
            case ast.For(target, iterable, body):
                inputs += _list_inputs([iterable], defined)
                inputs += _list_inputs(body, {*defined, *list_names([target])})
            case ast.With(items, body):
                inputs += _list_inputs([*items, *body], defined)
            case _:
                inputs += [name for name in list_names([statement]) if name not in defined]
    return list(dict.fromkeys(inputs))


def rename_variables(editor):
    renames = {old: new for old, new in SYNONYMS.items() if editor.random.random() < 0.5}
    for node in editor.list_nodes(ast.Name):
        node.id = renames.get(node.id, node.id)
    for node in editor.list_nodes(ast.arg):
        node.arg = renames.get(node.arg, node.arg)


def extract_function(editor):
    """Move consecutive statements into a function that takes and returns their variables."""
    loops = editor.list_nodes(ast.For)
    block = editor.choose_one(loops).body if loops else editor.tree.body
    start = editor.choose_one(range(len(block)))
    end = start + editor.random.randint(1, 5)
    statements = block[start:end]
    if any(editor.list_nodes((ast.Break, ast.Import, ast.ImportFrom), node) for node in statements):
        raise NotApplicableError
    assigned = _list_assigned_names(editor, statements)
    variables = _list_assigned_names(editor, [editor.tree]) + list_names(editor.list_nodes(ast.arg))
    parameters = [name for name in _list_inputs(statements, set()) if name in variables]
    block[start:end] = [placeholder := ast.Pass()]
    live_names = list_names([editor.tree], ast.Load) + parameters
    results = ", ".join(name for name in assigned if name in live_names)
    call = f"run_stage({', '.join(parameters)})"
    body = "\n".join([*map(ast.unparse, statements), f"return {results}"])
    editor.replace_node(placeholder, ast.parse(f"{results} = {call}" if results else call).body)
    editor.insert_code("module", format_block(f"def {call}", body))


def wrap_in_main(editor):
    if editor.list_nodes(ast.FunctionDef):
        raise NotApplicableError
    block, index = editor.locate_node(editor.find_site("module")[0])
    function = format_block("def main()", "\n".join(map(ast.unparse, block[index + 1 :])))
    block[index + 1 :] = ast.parse(f"{function}\nif __name__ == '__main__':\n    main()").body


def extract_constant(editor):
    constants = editor.list_nodes(ast.Constant)
    node = editor.choose_one(node for node in constants if type(node.value) in (int, float))
    definition, reference = editor.choose_one(
        [
            ("SETTING = {}", "SETTING"),
            ("CONFIG = dict(setting={})", "CONFIG['setting']"),
            (
                "import argparse\nparser = argparse.ArgumentParser()\n"
                "parser.add_argument('--setting', default={})\n"
                "args = parser.parse_args([])",
                "args.setting",
            ),
        ]
    )
    editor.replace_node(node, parse_expression(reference))
    editor.insert_code("module", definition.format(node.value))


def invert_condition(editor):
    """Swap the branches of an `if` under `not`, or mirror its comparison. Both hold for NaN."""
    node = editor.choose_one(_list_conditionals(editor))
    if isinstance(test := node.test, ast.Compare) and editor.random.random() < 0.5:
        operator = MIRRORED_OPERATORS[type(test.ops[0])]()
        node.test = ast.Compare(test.comparators[0], [operator], [test.left])
    else:
        node.test = ast.UnaryOp(ast.Not(), test)
        node.body, node.orelse = node.orelse or [ast.Pass()], node.body


def extract_condition(editor):
    """Move the test of an `if` into a flag variable or a helper function."""
    node = editor.choose_one(_list_conditionals(editor))
    test = ast.unparse(node.test)
    call = f"is_met({', '.join(list_names([node.test]))})"
    if editor.random.random() < 0.5:
        _insert_before(editor, node, f"is_met = {test}")
        node.test = parse_expression("is_met")
    else:
        editor.insert_code("module", f"def {call}:\n    return {test}")
        node.test = parse_expression(call)


def use_while_loop(editor):
    loop = editor.find_node(ast.For, "for epoch")
    epochs = range(*map(ast.literal_eval, loop.iter.args))
    test = f"epoch < {epochs.stop}"
    if editor.random.random() < 0.5:
        _insert_before(editor, loop, "done = False")
        editor.replace_node(editor.list_nodes(ast.Break, loop)[0], ast.parse("done = True").body)
        test += " and not done"
    _insert_before(editor, loop, f"epoch = {epochs.start}")
    body = loop.body + ast.parse("epoch += 1").body
    editor.replace_node(loop, ast.While(parse_expression(test), body, []))


def use_stop_flag(editor):
    loop = editor.find_node(ast.For, "for epoch")
    editor.replace_node(editor.list_nodes(ast.Break, loop)[0], ast.parse("stop = True").body)
    _insert_before(editor, loop, "stop = False")
    index = editor.choose_one([0, len(loop.body)])
    loop.body[index:index] = ast.parse("if stop:\n    break").body


def extract_stopper_class(editor):
    """Move a hand-written stopper's variables and statements into a class."""
    attributes = ("best_loss", "best_weights", "wait")
    for name in attributes:
        editor.replace_node(editor.find_node(ast.Assign, f"{name} ="), [])
    block, index = editor.locate_node(editor.find_site("after_validation")[0])
    stopper = ast.parse(STOPPER_CLASS).body[0]
    method = ast.parse("def __call__(self, val_loss, model):\n    return False").body[0]
    method.body[:0] = block[index + 1 :]
    stopper.body.append(method)
    block[index + 1 :] = ast.parse("if stopper(val_loss, model):\n    break").body
    _insert_before(editor, editor.find_node(ast.For, "for epoch"), "stopper = Stopper()")
    block, index = editor.locate_node(editor.find_site("module")[0])
    block.insert(index + 1, stopper)
    editor.replace_node(editor.list_nodes(ast.Break, method)[0], ast.Return(ast.Constant(True)))
    method_nodes = editor.list_nodes(root=method)
    for node in editor.list_nodes(ast.Name):
        if node.id in attributes:
            owner = ast.Name("self" if node in method_nodes else "stopper", ast.Load())
            editor.replace_node(node, ast.Attribute(owner, node.id, node.ctx))
