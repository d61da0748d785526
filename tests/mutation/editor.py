"""The syntax tree of one script, and the edits that all mutation operators share."""

import ast
from string import Template
from textwrap import indent

STEP_SITES = ("batch_start", "after_loss", "after_backward", "after_update")
EPOCH_SITES = ("epoch_start", "after_validation", "epoch_end")
KERAS_HOOKS = {
    "epoch_start": "on_epoch_begin(self, epoch, logs=None)",
    "after_update": "on_train_batch_end(self, step, logs=None)",
    "epoch_end": "on_epoch_end(self, epoch, logs=None)",
}


class NotApplicableError(Exception):
    """The operator's random choices do not apply to this script."""


def parse_expression(code):
    return ast.parse(code, mode="eval").body


def list_names(nodes, context=ast.AST):
    """Return the variables and parameters in `nodes`, limited to `context` such as `ast.Load`."""
    names = []
    for child in (child for node in nodes for child in ast.walk(node)):
        if isinstance(child, ast.Name) and isinstance(child.ctx, context):
            names.append(child.id)
        elif isinstance(child, ast.arg) and issubclass(ast.Store, context):
            names.append(child.arg)
    return list(dict.fromkeys(names))


def format_block(header, body):
    return f"{header}:\n{indent(body, '    ')}"


class Editor:
    """Edits the script of `side` in `pair`, with the choices of the generator `random`."""

    def __init__(self, pair, side, random):
        self.pair = pair
        self.side = side
        self.random = random
        self.tree = ast.parse(pair.read_source(side))

    def render_source(self):
        return ast.unparse(ast.fix_missing_locations(self.tree)) + "\n"

    def choose_one(self, options):
        options = list(options)
        if not options:
            raise NotApplicableError
        return self.random.choice(options)

    def list_nodes(self, node_type=ast.AST, root=None):
        return [node for node in ast.walk(root or self.tree) if isinstance(node, node_type)]

    def list_ancestors(self, node):
        """Return the nodes that contain `node`, innermost first."""
        parents = {
            child: parent for parent in self.list_nodes() for child in ast.iter_child_nodes(parent)
        }
        ancestors = []
        while node := parents.get(node):
            ancestors.append(node)
        return ancestors

    def find_node(self, node_type, prefix):
        """Return the outermost node of `node_type` whose source starts with `prefix`."""
        matches = [
            node for node in self.list_nodes(node_type) if ast.unparse(node).startswith(prefix)
        ]
        if not matches:
            raise NotApplicableError
        return matches[0]

    def locate_node(self, node):
        """Return the list that contains `node`, such as a block, and the index of `node`."""
        for _, value in ast.iter_fields(self.list_ancestors(node)[0]):
            if isinstance(value, list) and node in value:
                return value, value.index(node)
        raise NotApplicableError

    def replace_node(self, node, replacement):
        """Replace `node` with `replacement`: a node or, for a statement, a list of statements."""

        class Replacer(ast.NodeTransformer):
            def visit(self, candidate):
                return replacement if candidate is node else self.generic_visit(candidate)

        Replacer().visit(self.tree)

    def replace_statement(self, statement, code):
        self.replace_node(statement, self.parse_code(code, statement))

    def parse_code(self, code, neighbor):
        """Parse `code` for the scope of the node `neighbor`, expanding `$metric`, `$wait`, `$best`.

        Raise `NotApplicableError` if `code` reads a local variable of another function.
        """
        names = {"metric": self.pair.metric, "wait": self.pair.wait, "best": self.pair.best}
        try:
            code = Template(code).substitute({key: name for key, name in names.items() if name})
        except KeyError:
            raise NotApplicableError from None
        statements = ast.parse(code).body
        functions = self.list_nodes(ast.FunctionDef)
        enclosing = [node for node in self.list_ancestors(neighbor) if node in functions]
        top_level = [
            node for node in self.tree.body if not isinstance(node, ast.FunctionDef | ast.ClassDef)
        ]
        visible = list_names([*enclosing, *top_level, *statements], ast.Store)
        hidden = set(list_names(functions, ast.Store)) - set(visible)
        if hidden.intersection(list_names(statements, ast.Load)):
            raise NotApplicableError
        return statements

    def insert_code(self, site, code):
        """Insert `code` at `site`. A site within `fit` is a hook of a new callback."""
        if self.side == "keras" and site in KERAS_HOOKS:
            name = f"Monitor{len(self.list_nodes(ast.ClassDef)) or ''}"
            method = format_block(f"def {KERAS_HOOKS[site]}", code)
            self.insert_code(
                "setup", format_block(f"class {name}(keras.callbacks.Callback)", method)
            )
            self.add_callback(f"{name}()")
            return
        neighbor, offset = self.find_site(site)
        block, index = self.locate_node(neighbor)
        block[index + offset : index + offset] = self.parse_code(code, neighbor)

    def insert_sections(self, sections):
        for site, code in sections.items():
            self.insert_code(site, code)

    def find_site(self, site):
        """Return the statement next to `site`, and 0 if `site` precedes it or 1 if it follows."""
        if site == "module":
            imports = (ast.Import, ast.ImportFrom)
            return [node for node in self.tree.body if isinstance(node, imports)][-1], 1
        prefix = "model.fit(" if self.side == "keras" else "for epoch"
        training = self.find_node(ast.stmt, prefix)
        if site in ("setup", "teardown"):
            return training, int(site == "teardown")
        if site in ("epoch_start", "epoch_end"):
            return (training.body[0], 0) if site == "epoch_start" else (training.body[-1], 1)
        if site == "after_validation":
            metric = self.pair.metric
            return next(node for node in training.body if metric in list_names([node])), 1
        prefix, offset = {
            "before_steps": ("for step", 0),
            "batch_start": ("optimizer.zero_grad()", 0),
            "after_loss": ("loss.backward()", 0),
            "after_backward": ("optimizer.step()", 0),
            "after_update": ("optimizer.step()", 1),
            "after_steps": ("for step", 1),
        }[site]
        return self.find_node(ast.stmt, prefix), offset

    def set_argument(self, function_name, name, code):
        """Pass `code` as the keyword argument `name` in the call of `function_name`."""
        call = self.find_node(ast.Call, f"{function_name}(")
        call.keywords = [keyword for keyword in call.keywords if keyword.arg != name]
        call.keywords.append(ast.keyword(name, parse_expression(code)))

    def add_callback(self, code):
        """Add the expression `code` to the callbacks of `fit`, at a random index."""
        callbacks = self.find_node(ast.keyword, "callbacks=").value.elts
        callbacks.insert(self.random.randint(0, len(callbacks)), parse_expression(code))
