"""Operators that insert conditional code into the port."""

import ast

from tests.mutation.conditions import draw_test, draw_threshold, format_conditional, format_scaling
from tests.mutation.editor import EPOCH_SITES, STEP_SITES, format_block

UPDATE_SITES = (*EPOCH_SITES, "batch_start", "after_update")
"""The sites with no pending backward pass, at which weights can change in place."""


def _insert_action(editor, sites, actions):
    site = editor.choose_one(sites)
    editor.insert_code(site, format_conditional(editor, site, editor.choose_one(actions)))


def _insert_action_or_scaling(editor, sites, actions, target):
    if editor.random.random() < 0.5:
        _insert_action(editor, sites, actions)
    else:
        site = editor.choose_one(sites)
        editor.insert_code(site, format_scaling(editor, site, target))


def _choose_guarded_node(editor, node_type):
    """Return a node of `node_type` that runs in a step or after validation, and its site."""
    step_sites = {
        "optimizer.zero_grad()": "batch_start",
        "loss.backward()": "after_loss",
        "optimizer.step()": "after_backward",
    }
    candidates = [(editor.find_node(ast.stmt, code), site) for code, site in step_sites.items()]
    block, index = editor.locate_node(editor.find_site("after_validation")[0])
    for statement in block[index + 1 :]:
        candidates += [(node, "after_validation") for node in ast.walk(statement)]
    return editor.choose_one(item for item in candidates if isinstance(item[0], node_type))


def guard_statement(editor):
    """Skip an existing statement under a condition."""
    node, site = _choose_guarded_node(editor, (ast.Expr, ast.Assign, ast.AugAssign, ast.Break))
    preparation, test = draw_test(editor, site)
    header = editor.choose_one([f"if not {test}", f"if {test}"])
    editor.replace_statement(node, preparation + format_block(header, ast.unparse(node)))


def extend_condition(editor):
    """Add an operand to the test of an existing `if`."""
    node, site = _choose_guarded_node(editor, ast.If)
    preparation, test = draw_test(editor, site)
    original, body = ast.unparse(node).removeprefix("if ").split(":\n", 1)
    forms = [f"{original} or {test}", f"{test} or {original}", f"{original} and not {test}"]
    editor.replace_statement(node, f"{preparation}if {editor.choose_one(forms)}:\n{body}")


def skip_batch(editor):
    _insert_action(editor, STEP_SITES[:3], ["continue", "continue", "break"])


def add_stop_condition(editor):
    _insert_action(editor, EPOCH_SITES, ["break", "print('Stopping')\nbreak"])


def change_stopper_state(editor):
    actions = [
        "$wait = 0",
        "$wait += 1",
        "$wait = max(0, $wait - 1)",
        "$best = $metric",
        "continue",
    ]
    target = editor.choose_one(["$metric", "$best"])
    _insert_action_or_scaling(editor, ["after_validation"], actions, target)


def change_optimizer(editor):
    actions = [
        "for group in optimizer.param_groups:\n    group['lr'] *= 0.5",
        "for group in optimizer.param_groups:\n    group['lr'] = 0.02",
        "optimizer.param_groups[0].update(weight_decay=0.05)",
        "optimizer.state.clear()",
    ]
    target = "optimizer.param_groups[0]['lr']"
    _insert_action_or_scaling(editor, (*EPOCH_SITES, "after_backward"), actions, target)


def change_loss(editor):
    actions = [
        "loss = loss + 0.01 * sum(p.pow(2).sum() for p in model.parameters())",
        "loss = loss + 0.05 * output.abs().mean()",
        "loss = loss.sqrt()",
        "loss = loss / len(x)",
    ]
    _insert_action_or_scaling(editor, ["after_loss"], actions, "loss")


def change_gradients(editor):
    actions = [
        "nn.utils.clip_grad_norm_(model.parameters(), 0.2)",
        "nn.utils.clip_grad_value_(model.parameters(), 0.05)",
        "for p in model.parameters():\n    p.grad.mul_(0.5)",
        "next(model.parameters()).grad.zero_()",
        "optimizer.zero_grad()",
    ]
    _insert_action(editor, ["after_backward"], actions)


def clamp_tensor(editor):
    """Insert a tensor operation that has an effect only beyond a threshold."""
    loss_limit = draw_threshold(editor, editor.pair.loss_range)
    norm_limit = draw_threshold(editor, editor.pair.gradient_norm_range)
    input_limit = draw_threshold(editor, (2.0, 3.0))
    weight_limit = draw_threshold(editor, (0.8, 2.0))
    insertions = [
        ("after_loss", f"loss = loss.clamp(max={loss_limit})"),
        ("after_loss", f"loss = torch.where(loss < {loss_limit}, 0.5 * loss, loss)"),
        ("after_backward", f"nn.utils.clip_grad_norm_(model.parameters(), {norm_limit})"),
        ("batch_start", f"x = x.clamp(-{input_limit}, {input_limit})"),
        ("after_update", f"next(model.parameters()).data.clamp_(max={weight_limit})"),
    ]
    editor.insert_code(*editor.choose_one(insertions))


def change_weights(editor):
    actions = [
        "with torch.no_grad():\n    for p in model.parameters():\n        p.mul_(0.9)",
        "for p in model.parameters():\n    p.data.clamp_(-0.5, 0.5)",
        "list(model.parameters())[-1].data.zero_()",
        "list(model.children())[-1].reset_parameters()",
    ]
    _insert_action(editor, UPDATE_SITES, actions)


def change_batch(editor):
    actions = [
        "x = x + 0.1 * torch.randn_like(x)",
        "x = x - x.mean(0)",
        "x, y = x[:-2], y[:-2]",
        "x, y = torch.cat([x, x[:4]]), torch.cat([y, y[:4]])",
        "y = y.flip(0)",
    ]
    _insert_action_or_scaling(editor, ["batch_start"], actions, "x")


def freeze_layers(editor):
    actions = [
        "next(model.children()).requires_grad_(False)",
        "for p in list(model.parameters())[-2:]:\n    p.requires_grad = False",
        "model.eval()",
    ]
    _insert_action(editor, UPDATE_SITES, actions)
