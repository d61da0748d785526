"""Convert a `Sequential` and its calls of `add`, each where it stands."""

from collections.abc import Iterator, Sequence

import libcst as cst

from parity.conversion import syntax
from parity.conversion.calls import KerasCall, find_construction, open_call
from parity.conversion.models import layers
from parity.conversion.models.lines import Code, find_used_names, render_lines
from parity.conversion.models.walker import Walker
from parity.conversion.rewriter import Rewriter
from parity.conversion.syntax import Statement, get_text
from parity.core.errors import UnconvertibleError
from parity.equivalents.converters.interface import Chain, Step, Tensor
from parity.equivalents.sizes import Size

_MODEL = "model"
"""The key of the only tensor."""


def convert_sequential_models(rewriter: Rewriter) -> None:
    # A model in another's list of layers comes later in the source, and is needed first.
    for call in reversed(rewriter.source.find_calls("keras.Sequential")):
        walker = _SequentialWalker(rewriter, call)
        try:
            walker.convert_model()
        except UnconvertibleError as error:
            for statement in [walker.statement, *filter(walker.builds_model, walker.later)]:
                rewriter.failures[statement] = str(error)


class _SequentialWalker(Walker):
    def __init__(self, rewriter: Rewriter, call: cst.Call) -> None:
        super().__init__(rewriter)
        self._call = call
        self.statement = self.source.get_statement(call)
        assignment = syntax.split_assignment(self.statement)
        self._variable = assignment[0] if assignment and assignment[1] is call else None
        self.later = self._list_later_statements()
        """The statements after the constructor, up to the last call of `add`."""
        self._logit_layers: list[cst.BaseExpression] = []
        self._has_mask = False

    def builds_model(self, node: cst.CSTNode) -> bool:
        return bool(self._list_added_layers(node))

    def convert_model(self) -> None:
        with self.rewriter.collect_pending() as pending:
            with open_call(self.rewriter, self._call) as call:
                display = call.get_node("layers")
            listed = syntax.get_items(display) if display else []
            if listed is None:
                raise UnconvertibleError("its layers are not written out in a list")
            added = [layer for line in self.later for layer in self._list_added_layers(line)]
            if any(self.rewriter.plan.recipes.find_logit_activations(self.source, self._call)):
                self._logit_layers = list(self._find_last_layers(self.later)) or listed[-1:]
            self.tensors[_MODEL] = self._find_input([*listed, *added])
            items = self._convert_display(display, listed)
            if not self.later:
                items += [f"{module}," for module in self._finish_model()]
        blocks = {statement: Code() for statement in self.later}
        for statement, code in blocks.items():
            if self.builds_model(statement):
                self.convert_statement(statement, code)
            else:
                self.protect_sizes(statement, code)
        if self.later:
            self._append_modules(self._finish_model(), blocks[self.later[-1]])
        self._write_edits(pending, items, blocks)

    def convert_line(self, line: cst.SimpleStatementLine, code: Code) -> None:
        if syntax.split_method_call(line) is None:
            raise UnconvertibleError("it uses the result of add")
        self._append_modules(self._convert_layer(self._list_added_layers(line)[0]), code)

    def move_channels(self, variable: str, first: bool, code: Code) -> None:
        chain = Chain(self.tensors[_MODEL])
        chain.move_channels(first)
        self._append_modules(self._format_steps(chain), code)

    def _write_edits(
        self, pending: list[str], items: list[str], blocks: dict[Statement, Code]
    ) -> None:
        rewriter = self.rewriter
        used_names = find_used_names([line for code in blocks.values() for line in code.init])
        texts = {line: render_lines(code.init, used_names) for line, code in blocks.items()}
        for statement, lines in texts.items():
            if self.builds_model(statement):
                rewriter.edits[statement] = "\n".join(lines)
            else:
                rewriter.insertions[statement] += lines
        container = "MaskedSequential" if self._has_mask else "nn.Sequential"
        model = "\n".join([f"{container}(", *items, ")"]) if items else f"{container}()"
        rewriter.insertions[self.statement] += dict.fromkeys(pending)
        if self._variable:
            last = [self.statement, *self.later][-1]
            rewriter.additions[last].append(layers.format_completion(rewriter, self._variable))
        rewriter.edits[self._call] = (
            model if self._variable else layers.format_completion(rewriter, model)
        )

    def _list_later_statements(self) -> list[Statement]:
        statements = []
        for statement in self.source.split_block(self.statement)[1] if self._variable else ():
            if self._variable in syntax.list_bound_names(get_text(statement)):
                break
            statements.append(statement)
        while statements and not self.builds_model(statements[-1]):
            statements.pop()
        return statements

    def _list_added_layers(self, node: cst.CSTNode) -> list[cst.BaseExpression]:
        if isinstance(node, cst.FunctionDef | cst.ClassDef):
            return []
        calls = filter(None, map(syntax.split_method_call, syntax.find_all(node, cst.Call)))
        return [
            call.args[0].value
            for receiver, method, call in calls
            if method == "add" and call.args and get_text(receiver) == self._variable
        ]

    def _find_last_layers(self, statements: Sequence[Statement]) -> Iterator[cst.BaseExpression]:
        """Yield the layer that ends the model, for each branch of a final `if`."""
        last = next(filter(self.builds_model, reversed(statements)), None)
        clause: cst.CSTNode | None = last
        while isinstance(clause, cst.If | cst.Else | cst.With):
            yield from self._find_last_layers(syntax.get_body(clause.body))
            clause = getattr(clause, "orelse", None)
        if isinstance(last, cst.SimpleStatementLine | cst.For | cst.While):
            yield self._list_added_layers(last)[-1]

    def _find_input(self, nodes: Sequence[cst.BaseExpression]) -> Tensor:
        records = layers.list_records(self.rewriter, self._call)
        first_layers = [node for node in nodes[:2] if not self.source.has_kind(node, "model")]
        calls = [
            KerasCall(self.rewriter, find_construction(self.rewriter, n))
            for n in first_layers
            if self._is_builtin(n)
        ]
        names = [call.name for call in calls if not call.name.startswith("Input")]
        holds_indices = (
            records[0].inputs[0].holds_indices if records else names[:1] == ["Embedding"]
        )
        first = (
            calls[0]
            if calls and first_layers[0] is nodes[0] and self._is_builtin(nodes[0])
            else None
        )
        shape = layers.read_input_shape(first) if first else None
        live_shapes = {record.inputs[0].shape for record in records}
        if shape is None and first and first.is_given("input_length"):
            lengths = {(value.data,) for value in first.list_values("input_length")}
            shape = (first.get_size("input_length"),) if live_shapes <= lengths else None
        if shape is None and len(live_shapes) == 1:
            shape = layers.to_sizes(live_shapes.pop())
        if shape is None and holds_indices:
            shape = (Size.from_live(None),)
        if shape is None:
            raise UnconvertibleError(
                "the model has no single input shape. Start it with keras.Input"
            )
        return Tensor(shape, holds_indices=holds_indices)

    def _is_builtin(self, node: cst.BaseExpression) -> bool:
        return self.source.get_api(find_construction(self.rewriter, node).func) is not None

    def _convert_display(
        self, display: cst.BaseExpression | None, nodes: Sequence[cst.BaseExpression]
    ) -> list[str]:
        """Return the lines of the constructor's arguments, with the user's comments among them."""
        comments = syntax.find_all(display, cst.Comment) if display else []
        lines = []
        for node in nodes:
            site = self.source.get_site(node)
            while comments and self.source.get_site(comments[0]).line < site.end_line:
                lines.append(comments.pop(0).value)
            modules = [
                item if item.startswith("#") else f"{item}," for item in self._convert_layer(node)
            ]
            if modules and comments and self.source.get_site(comments[0]).line == site.end_line:
                modules[-1] += f"  {comments.pop(0).value}"
            lines += modules
        return [*lines, *(comment.value for comment in comments)]

    def _convert_layer(self, node: cst.BaseExpression) -> list[str]:
        """Return the code of the modules for the layer `node`, after any comment on them."""
        if self.source.has_kind(node, "tensor"):
            find_construction(self.rewriter, node)
            return []
        chain = Chain(self.tensors[_MODEL])
        layers.convert_layer(self.rewriter, node, chain)
        comments = []
        is_reported = any(call in self.rewriter.unconverted for call in syntax.walk(node))
        if node in self._logit_layers and not is_reported:
            activation = chain.steps[-1].activation if chain.steps else ""
            if activation or self.source.has_run(node):
                layers.remove_final_activation(chain)
                comments.append(layers.LOGITS_COMMENT.format(activation))
        modules = self._format_steps(chain)
        if (
            self.rewriter.plan.indexes_layers
            and len(modules) != 1
            and not get_text(node).count("InputLayer")
        ):
            if any(step.reads_mask or step.defines_mask for step in chain.steps):
                raise UnconvertibleError("the script indexes the layers of a model that has a mask")
            modules = [f"nn.Sequential({', '.join(modules)})"]
        return [*comments, *modules]

    def _finish_model(self) -> list[str]:
        chain = Chain(self.tensors[_MODEL])
        if chain.tensor.mask and chain.rank > 1:
            raise UnconvertibleError("its output has a mask, which Keras applies to the loss")
        chain.move_channels(first=False)
        return self._format_steps(chain)

    def _format_steps(self, chain: Chain) -> list[str]:
        self.tensors[_MODEL] = chain.tensor
        self._has_mask |= any(step.defines_mask for step in chain.steps)
        return list(map(self._format_step, chain.steps))

    def _format_step(self, step: Step) -> str:
        module = layers.format_module(self.rewriter, step)
        return f"WithMask({module})" if step.reads_mask else module

    def _append_modules(self, items: Sequence[str], code: Code) -> None:
        lines = (
            item if item.startswith("#") else f"{self._variable}.append({item})" for item in items
        )
        code.init += lines
