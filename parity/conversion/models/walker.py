"""Follow the shapes of tensors through the branches and loops that build a model.

A size is an expression over the user's variables. Where it depends on the control flow, or where
one of its variables is assigned again, it is stored in a variable of its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import libcst as cst

from parity.conversion import syntax
from parity.conversion.models.lines import Code, Line, SizeAssignment, Suite
from parity.conversion.names import choose_name
from parity.conversion.rewriter import Rewriter
from parity.conversion.syntax import Statement
from parity.core.errors import UnconvertibleError
from parity.equivalents.converters.interface import Tensor
from parity.equivalents.sizes import UNKNOWN, Size

Tensors = dict[str, Tensor]
_Axis = tuple[str, int]
"""A tensor's variable, and a negative index into its shape."""
_AXIS_NAMES = {
    1: ("features",),
    2: ("length", "features"),
    3: ("height", "width", "channels"),
    4: ("depth", "height", "width", "channels"),
}


def get_axis_name(rank: int, index: int) -> str:
    return _AXIS_NAMES[rank][index] if rank in _AXIS_NAMES else "size"


class Walker(ABC):
    """Converts statements in order. `tensors` holds the tensor in each variable."""

    def __init__(self, rewriter: Rewriter) -> None:
        self.rewriter = rewriter
        self.source = rewriter.source
        self.tensors: Tensors = {}

    @abstractmethod
    def builds_model(self, node: cst.CSTNode) -> bool:
        """Return whether `node` contains a part of the model."""

    @abstractmethod
    def convert_line(self, line: cst.SimpleStatementLine, code: Code) -> None: ...

    @abstractmethod
    def move_channels(self, variable: str, first: bool, code: Code) -> None:
        """Add the code that gives the tensor in `variable` this layout."""

    def join_branches(self, headers: Sequence[str], branches: Sequence[Code], code: Code) -> None:
        code.init += [
            Suite(header, branch.init) for header, branch in zip(headers, branches, strict=True)
        ]

    def convert_loop_body(self, loop: cst.For | cst.While, body: Code) -> None:
        self.convert_block(syntax.get_body(loop.body), body)

    def join_loop(self, header: str, body: Code, code: Code) -> None:
        code.init.append(Suite(header, body.init))

    def save_state(self) -> object:
        """Return what `restore_state` needs to undo the conversion of statements."""
        return dict(self.tensors)

    def restore_state(self, state: object) -> None:
        assert isinstance(state, dict)
        self.tensors = dict(state)

    def convert_block(self, statements: Iterable[Statement], code: Code) -> None:
        for statement in statements:
            code.init += syntax.list_leading_comments(statement)
            self.convert_statement(statement, code)

    def convert_statement(self, statement: Statement, code: Code) -> None:
        if not self.builds_model(statement):
            self.protect_sizes(statement, code)
            self._keep_statement(statement, code)
        elif isinstance(statement, cst.SimpleStatementLine):
            self._convert_with_comment(statement, code)
        elif isinstance(statement, cst.If):
            self._convert_branches(statement, code)
        elif isinstance(statement, cst.For | cst.While) and not statement.orelse:
            self._convert_loop(statement, code)
        elif isinstance(statement, cst.With):
            body = Code(forward=code.forward)
            self.convert_block(syntax.get_body(statement.body), body)
            code.init.append(Suite(self._get_header(statement), body.init))
        else:
            raise UnconvertibleError(f"it adds layers in a {type(statement).__name__} statement")

    def protect_sizes(self, statement: Statement, code: Code) -> None:
        """Store the sizes that read a variable which `statement` assigns."""
        axes = self._list_axes_reading(syntax.list_bound_names(syntax.get_text(statement)))
        self._store_sizes(self._name_axes(axes, [self.tensors]), code)

    def _keep_statement(self, statement: Statement, code: Code) -> None:
        if self.rewriter.edits.get(statement) == "":
            return
        if isinstance(statement, cst.SimpleStatementLine):
            with self.rewriter.collect_pending() as pending:
                text = self.rewriter.get_code(statement)
            code.init += [*_split_lines(pending), text]
        elif isinstance(statement, cst.If):
            self._convert_branches(statement, code)
        elif isinstance(statement, cst.For | cst.While | cst.With):
            body = Code()
            self.convert_block(syntax.get_body(statement.body), body)
            code.init.append(Suite(self._get_header(statement), body.init))
        else:
            raise UnconvertibleError(f"it has a {type(statement).__name__} among its layers")

    def _convert_with_comment(self, line: cst.SimpleStatementLine, code: Code) -> None:
        own = Code()
        with self.rewriter.collect_pending() as pending:
            self.convert_line(line, own)
        comments = syntax.list_comments(line.with_changes(leading_lines=()))
        lines = own.init or own.forward
        if lines and comments and isinstance(lines[-1], str):
            lines[-1] += f"  {comments.pop()}"
        code.init += [*comments, *_split_lines(pending), *own.init]
        code.forward += own.forward

    def _convert_branches(self, statement: cst.If, code: Code) -> None:
        entry = self.tensors
        headers: list[str] = []
        branches, exits = [], []
        clause: cst.If | cst.Else | None = statement
        while not headers or headers[-1] != "else:":
            self.tensors = dict(entry)
            branches.append(Code())
            self.convert_block(syntax.get_body(clause.body) if clause else (), branches[-1])
            exits.append(self.tensors)
            if isinstance(clause, cst.If):
                headers.append(
                    f"{'elif' if headers else 'if'} {self.rewriter.get_code(clause.test)}:"
                )
                clause = clause.orelse
            else:
                headers.append("else:")
        self._merge_tensors(exits, branches)
        self.join_branches(headers, branches, code)

    def _merge_tensors(self, exits: Sequence[Tensors], branches: Sequence[Code]) -> None:
        """End each branch with the same layouts and size variables."""
        variables = [name for name in exits[0] if all(name in tensors for tensors in exits)]
        axes = []
        for name in variables:
            if len({tensors[name].mask for tensors in exits if len(tensors[name].shape) > 1}) > 1:
                raise UnconvertibleError("a tensor has a mask in only some branches")
            shapes = [tensors[name].shape for tensors in exits]
            indices = range(-min(map(len, shapes)), 0)
            axes += [(name, i) for i in indices if len({shape[i] for shape in shapes}) > 1]
        names = self._name_axes(axes, exits)
        for self.tensors, branch in zip(exits, branches, strict=True):
            for name in variables:
                self.move_channels(name, exits[-1][name].is_channels_first, branch)
            self._store_sizes(names, branch)
        self.tensors = {
            name: _intersect([tensors[name] for tensors in exits]) for name in variables
        }

    def _convert_loop(self, loop: cst.For | cst.While, code: Code) -> None:
        if any(isinstance(node, cst.Break | cst.Continue) for node in syntax.walk(loop)):
            raise UnconvertibleError("a loop that adds layers has break or continue")
        state = self.save_state()
        self.convert_loop_body(loop, Code())  # This shows what an iteration changes.
        after = self.tensors
        self.restore_state(state)
        self._require_constant_masks(after)
        axes = self._list_axes_reading(syntax.list_bound_names(syntax.get_text(loop)))
        for name, tensor in self.tensors.items():
            shape = after.get(name, tensor).shape
            indices = range(-min(len(shape), len(tensor.shape)), 0)
            axes += [(name, index) for index in indices if shape[index] != tensor.shape[index]]
            self.move_channels(name, after.get(name, tensor).is_channels_first, code)
        names = self._name_axes(axes, [self.tensors])
        self._store_sizes(names, code)
        entry, body = dict(self.tensors), Code()
        self.convert_loop_body(loop, body)
        for name, tensor in entry.items():
            self.move_channels(name, tensor.is_channels_first, body)
        self._store_sizes(names, body)
        self.join_loop(self._get_header(loop), body, code)

    def _require_constant_masks(self, after: Tensors) -> None:
        """Raise if an iteration, which ends with the tensors `after`, changes a mask."""
        drops_masks = "LSTM" in self.source.trace.mask_dropping_layers
        for name in self.tensors.keys() & after.keys():
            before, tensor = self.tensors[name], after[name]
            # Only the last iteration can turn a sequence into a vector.
            if before.mask != tensor.mask and (len(tensor.shape) > 1 or drops_masks):
                raise UnconvertibleError("a tensor has a mask in only some iterations of a loop")

    def _get_header(self, statement: cst.For | cst.While | cst.With) -> str:
        get_code = self.rewriter.get_code
        if isinstance(statement, cst.For):
            return f"for {get_code(statement.target)} in {get_code(statement.iter)}:"
        if isinstance(statement, cst.While):
            return f"while {get_code(statement.test)}:"
        return f"with {''.join(map(get_code, statement.items))}:"

    def _list_axes_reading(self, variables: Collection[str]) -> list[_Axis]:
        def reads_variable(size: Size) -> bool:
            attributes = (name for name in variables if "." in name and size.is_known)
            return bool(size.variables & {*variables}) or any(a in str(size) for a in attributes)

        return [
            (name, index - len(tensor.shape))
            for name, tensor in self.tensors.items()
            for index, size in enumerate(tensor.shape)
            if reads_variable(size)
        ]

    def _name_axes(self, axes: Sequence[_Axis], states: Sequence[Tensors]) -> dict[_Axis, str]:
        """Choose a variable for each of `axes` that no other size in `states` reads."""
        taken = self.rewriter.list_taken_names()
        for tensors in states:
            for name, tensor in tensors.items():
                indices = (i for i in range(-len(tensor.shape), 0) if (name, i) not in axes)
                taken.update(*(tensor.shape[index].variables for index in indices))
        names = {}
        for name, index in sorted(set(axes)):
            preferred = get_axis_name(len(states[0][name].shape), index)
            names[name, index] = choose_name(preferred, taken)
            taken.add(names[name, index])
        return names

    def _store_sizes(self, names: dict[_Axis, str], code: Code) -> None:
        sizes = {}
        for (name, index), variable in names.items():
            shape = list(self.tensors[name].shape)
            if -index <= len(shape) and shape[index].is_known:
                sizes[variable], shape[index] = shape[index], Size.parse(variable)
                self.tensors[name] = replace(self.tensors[name], shape=tuple(shape))
        code.init.append(SizeAssignment(sizes))


def _intersect(tensors: Sequence[Tensor]) -> Tensor:
    """Return what is known of a tensor that may be any of `tensors`."""
    longest = max(tensors, key=lambda tensor: len(tensor.shape))
    shapes = [tensor.shape for tensor in tensors]
    shape = [
        size
        if all(other[index:][:1] == (size,) for other in shapes if -index <= len(other))
        else UNKNOWN
        for index, size in enumerate(longest.shape, -len(longest.shape))
    ]
    holds_indices = all(tensor.holds_indices for tensor in tensors)
    return replace(longest, shape=tuple(shape), holds_indices=holds_indices)


def _split_lines(statements: Iterable[str]) -> list[Line]:
    """Split off the comments above each statement, which need their own indentation."""
    lines: list[Line] = []
    for text in dict.fromkeys(statements):
        while text.startswith("#") and "\n" in text:
            comment, _, text = text.partition("\n")
            lines.append(comment)
        lines.append(text)
    return lines
