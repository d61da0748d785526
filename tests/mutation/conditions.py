"""Random conditions on the state of a training, and the forms in which code can test them."""

import ast
from dataclasses import dataclass

from tests.mutation.editor import STEP_SITES, NotApplicableError, format_block

GRADIENT_NORMS = (
    "torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])",
    "sum(p.grad.pow(2).sum().item() for p in model.parameters()) ** 0.5",
    "torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()",
)
BATCH_STATISTICS = (
    ("x.abs().max()", (2.0, 3.0)),
    ("x.mean().item()", (-0.2, 0.2)),
    ("x[:, 0].std()", (0.7, 1.2)),
    ("y.float().mean()", (0.2, 1.2)),
    ("(y > 0).sum().item()", (3, 11)),
)


@dataclass(frozen=True)
class Condition:
    subject: str
    """An expression for the tested value."""
    comparison: str
    """The code that follows `subject`, such as `>= 3`."""

    def __str__(self):
        return f"{self.subject} {self.comparison}"


def draw_threshold(editor, value_range):
    return round(editor.random.uniform(*value_range), 2)


def list_measurements(editor, site):
    """Return the real-valued expressions that are defined at `site`, each with its range."""
    pair = editor.pair
    if editor.side == "keras":
        loss, metric = ("logs['loss']", pair.loss_range), ("logs['$metric']", pair.metric_range)
        return {"after_update": [loss], "epoch_end": [loss, metric]}.get(site, [])
    measurements = []
    if site in STEP_SITES:
        measurements.append(editor.choose_one(BATCH_STATISTICS))
    if site not in ("epoch_start", "batch_start"):
        measurements.append((editor.choose_one(["loss.item()", "loss"]), pair.loss_range))
    if site in ("after_backward", "after_update"):
        measurements.append((editor.choose_one(GRADIENT_NORMS), pair.gradient_norm_range))
    if site in ("after_validation", "epoch_end"):
        measurements += [("$metric", pair.metric_range), ("abs($metric - $best)", (0.01, 0.1))]
    return measurements


def _draw_counter_comparison(editor, limit):
    value, period = editor.random.randint(1, limit), editor.random.randint(2, max(limit, 2))
    return editor.choose_one(
        [
            f">= {value}",
            f"> {value}",
            f"== {value}",
            f"in ({value}, {value + period})",
            f"% {period} == {editor.choose_one([0, period - 1])}",
        ]
    )


def draw_condition(editor, site):
    """Return a `Condition` that can be evaluated at `site`."""
    if editor.side == "keras":
        counters = [("stopper.wait", 2)]
        if site == "after_update":
            counters += [("step", 2), ("int(self.model.optimizer.iterations)", 15)]
        else:
            counters += [("epoch", 6)]
    else:
        counters = [("epoch", 6), ("$wait", 2)]
        if site in STEP_SITES:
            counters.append(editor.choose_one([("step", 2), ("(3 * epoch + step)", 15)]))
    conditions = [
        Condition(subject, _draw_counter_comparison(editor, limit)) for subject, limit in counters
    ]
    for subject, value_range in list_measurements(editor, site):
        operator = editor.choose_one(["<", ">", "<=", ">="])
        conditions.append(Condition(subject, f"{operator} {draw_threshold(editor, value_range)}"))
    if editor.side == "torch" and site in STEP_SITES and editor.random.random() < 0.3:
        conditions.append(Condition(editor.choose_one(["len(x)", "y.size(0)"]), "<= 15"))
    return editor.choose_one(conditions)


def draw_test(editor, site):
    """Return the statements that prepare a random test at `site`, and the test's expression."""
    condition = draw_condition(editor, site)
    match editor.choose_one(["plain", "plain", "conjunction", "helper", "flag", "variable"]):
        case "conjunction":
            keyword = editor.choose_one(["and", "and", "or"])
            return "", f"({condition} {keyword} {draw_condition(editor, site)})"
        case "helper":
            bodies = [
                f"return value {condition.comparison}",
                f"if value {condition.comparison}:\n    return True\nreturn False",
            ]
            definition = format_block("def is_due(value)", editor.choose_one(bodies))
            editor.insert_code("module", definition)
            return "", f"is_due({condition.subject})"
        case "flag":
            assignments = [
                f"triggered = {condition}\n",
                f"triggered = False\nif {condition}:\n    triggered = True\n",
            ]
            return editor.choose_one(assignments), "triggered"
        case "variable":
            return f"current = {condition.subject}\n", f"(current {condition.comparison})"
    return "", f"({condition})"


def format_conditional(editor, site, action):
    """Return code for `site` that runs the statements `action` under a random condition."""
    preparation, test = draw_test(editor, site)
    forms = [format_block(f"if {test}", action)] * 4
    forms.append(f"if not {test}:\n    pass\n{format_block('else', action)}")
    statements = ast.parse(action.replace("$", "")).body
    if len(statements) == 1 and isinstance(statements[0], ast.Expr):
        forms += [
            f"{test} and {action}",
            f"not {test} or {action}",
            f"{action} if {test} else None",
        ]
    return preparation + editor.choose_one(forms)


def format_scaling(editor, site, target):
    """Return code for `site` that multiplies `target` by a factor that is 1 only at times."""
    factor = editor.choose_one([0.1, 0.5, 0.8, 0.95, 1.05, 1.5, 2.0])
    if editor.random.random() < 0.3:
        counter = "(step + 1)" if editor.side == "keras" and site in STEP_SITES else "(epoch + 1)"
        subject, value_range = editor.choose_one(
            [(counter, (2, 6)), *list_measurements(editor, site)]
        )
        if value_range[0] <= 0:
            raise NotApplicableError
        ratio = f"float({subject}) / {draw_threshold(editor, value_range)}"
        bounds = [f"min(1.0, {ratio})", f"max(1.0, {ratio})", f"1 / max({ratio}, 1)"]
        return f"{target} = {target} * ({editor.choose_one(bounds)})"
    preparation, test = draw_test(editor, site)
    forms = [
        f"if {test}:\n    {target} = {target} * {factor}",
        f"{target} = {target} * {factor} if {test} else {target}",
        f"scale = {factor} if {test} else 1.0\n{target} = scale * {target}",
        f"{target} = {target} * ({test} and {factor} or 1.0)",
        f"{target} = {target} * {factor} ** int({test})",
        f"{target} = {target} * (1.0, {factor})[bool({test})]",
    ]
    return preparation + editor.choose_one(forms)
