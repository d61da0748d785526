"""Apply the handlers and the planned edits to one source file."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import libcst as cst

from parity.conversion import formatting, syntax
from parity.conversion.names import choose_name, remove_markers
from parity.conversion.plan import Plan
from parity.conversion.source import Source
from parity.conversion.syntax import Statement, get_text
from parity.core.errors import UnconvertibleError

ExpressionHandler = Callable[["Rewriter", cst.BaseExpression], str | None]
"""Returns the torch code for an expression, or `None` if the expression is not its concern."""
StatementHandler = Callable[["Rewriter", Statement], str | None]
"""Returns the statements that replace one, an empty string to remove it, or `None`."""

UNCONVERTED_MARK = "# NOT CONVERTED:"


class Rewriter:
    """Converts `source`. A planning pass may fill in edits before `rewrite_module` runs."""

    def __init__(
        self,
        source: Source,
        plan: Plan,
        statement_handlers: Sequence[StatementHandler],
        expression_handlers: Sequence[ExpressionHandler],
    ) -> None:
        self.source = source
        self.plan = plan
        self._statement_handlers = statement_handlers
        self._expression_handlers = expression_handlers
        self.reset()

    def reset(self) -> None:
        self.edits: dict[cst.CSTNode, str] = {}
        """The code that replaces a statement or an expression."""
        self.failures: dict[cst.CSTNode, str] = {}
        """The reason that a planning pass could not convert a statement."""
        self.moved: set[cst.CSTNode] = set()
        """The statements that are now elsewhere, with their comments."""
        self.insertions: dict[cst.CSTNode, list[str]] = defaultdict(list)
        """The statements to insert before a statement."""
        self.additions: dict[cst.CSTNode, list[str]] = defaultdict(list)
        """The statements to insert after a statement."""
        self.unconverted: dict[cst.CSTNode, str] = {}
        self.generated: set[cst.CSTNode] = set()
        """The statements of the result that are not the user's own."""
        self.pending: list[str] = []
        """The statements that must run before the one that is being converted."""
        self._created_names: set[str] = set()
        self._depth = 0

    def create_name(self, preferred: str) -> str:
        """Return a new variable name that neither the user's nor the generated code has."""
        name = choose_name(preferred, self.list_taken_names())
        self._created_names.add(name)
        return name

    def list_taken_names(self) -> set[str]:
        return {*self.source.identifiers, *self.plan.reserved, *self._created_names}

    def get_code(self, node: cst.CSTNode) -> str:
        """Return the converted code of an expression, or of a statement without its comments."""
        converted = self._transform(node)
        return (
            syntax.get_bare_text(converted)
            if isinstance(converted, Statement)
            else get_text(converted)
        )

    @contextmanager
    def collect_pending(self) -> Iterator[list[str]]:
        outer, self.pending = self.pending, []
        try:
            yield self.pending
        finally:
            self.pending = outer

    def mark_unconverted(self, node: cst.CSTNode, reason: str) -> str:
        """Record `reason`, and return `node` as a comment above a `raise` statement."""
        reason = " ".join(remove_markers(reason).split())
        self.unconverted[node] = reason
        text = syntax.get_bare_text(node) if isinstance(node, Statement) else get_text(node)
        comments = (f"# {line}".rstrip() for line in re.split(r"\r\n|\r|\n", remove_markers(text)))
        error = f"raise NotImplementedError({reason!r})"
        return "\n".join([UNCONVERTED_MARK, *comments, error])

    def convert_expression(self, node: cst.BaseExpression) -> str | None:
        if node in self.edits:
            return self.edits[node]
        codes = (handler(self, node) for handler in self._expression_handlers)
        return next((code for code in codes if code is not None), None)

    def rewrite_module(self) -> cst.Module:
        module = self.source.module
        body, footer = self._rewrite_statements(syntax.get_body(module))
        return module.with_changes(body=body, footer=[*footer, *module.footer])

    def rewrite_block(self, block: cst.IndentedBlock) -> cst.IndentedBlock:
        self._depth += 1
        body, footer = self._rewrite_statements(syntax.get_body(block))
        self._depth -= 1
        return block.with_changes(body=body, footer=[*footer, *block.footer])

    def _rewrite_statements(
        self, statements: Sequence[Statement]
    ) -> tuple[list[Statement], list[cst.EmptyLine]]:
        """Return the new statements, and the comments of removed ones that no statement follows."""
        body: list[Statement] = []
        lines: list[cst.EmptyLine] = []
        for statement in statements:
            leading = list(statement.leading_lines)
            if statement in self.moved:
                leading = [line for line in leading if not line.comment]
            if lines and not any(line.comment for line in lines):  # Blank lines do not add up.
                lines = lines[sum(not line.comment for line in leading) :]
            lines += leading
            replacement, comments = self._rewrite_statement(statement)
            lines += [cst.EmptyLine(comment=cst.Comment(comment)) for comment in comments]
            if replacement:
                first = formatting.prepend_lines(replacement[0], lines)
                if replacement[0] in self.generated:
                    self.generated.add(first)
                body += [first, *replacement[1:]]
                lines = []
        return body, [line for line in lines if line.comment]

    def _rewrite_statement(self, statement: Statement) -> tuple[list[Statement], list[str]]:
        """Return the replacement of `statement`, and the comments in it that the former lacks."""
        with self.collect_pending() as pending:
            try:
                converted = self._convert_statement(statement)
            except UnconvertibleError as error:
                return self._parse([self.mark_unconverted(statement, str(error))]), []
        before = self._parse([*self.insertions[statement], *dict.fromkeys(pending)])
        if isinstance(converted, str):
            middle = self._parse([converted])
        else:
            middle = [converted.with_changes(leading_lines=())]
        replacement = [*before, *middle, *self._parse(self.additions[statement])]
        if not isinstance(converted, str) or statement in self.moved:
            return replacement, []
        kept = "".join(map(get_text, replacement))
        comments = syntax.list_comments(statement.with_changes(leading_lines=()))
        return replacement, [
            text for text in comments if f"# {text[1:].strip()}" not in kept and text not in kept
        ]

    def _convert_statement(self, statement: Statement) -> Statement | str:
        if statement in self.failures:
            raise UnconvertibleError(self.failures[statement])
        if statement in self.moved or statement in self.edits:
            return self.edits.get(statement, "")
        for handler in self._statement_handlers:
            if (code := handler(self, statement)) is not None:
                return code
        transformer = _Transformer(self)
        converted: Any = statement.visit(transformer)
        if transformer.has_changes and isinstance(converted, cst.SimpleStatementLine):
            code = syntax.get_bare_text(converted)
            if "\n" in code or len(code) + self._indentation > formatting.LINE_LENGTH:
                return code
        return converted  # type: ignore[no-any-return]

    @property
    def _indentation(self) -> int:
        return self._depth * len(self.source.module.default_indent.expandtabs())

    def _parse(self, codes: Sequence[str]) -> list[Statement]:
        statements = formatting.parse_statements("\n".join(codes), self._indentation)
        self.generated.update(statements)
        return statements

    def _transform(self, node: cst.CSTNode) -> Any:
        return node.visit(_Transformer(self))


class _Transformer(cst.CSTTransformer):
    """Replaces the outermost expressions that have a handler, and rewrites the nested blocks."""

    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._replacements: dict[cst.CSTNode, cst.CSTNode] = {}
        self.has_changes = False

    def on_visit(self, node: cst.CSTNode) -> bool:
        if isinstance(node, cst.IndentedBlock):
            self._replacements[node] = self._rewriter.rewrite_block(node)
        elif isinstance(node, cst.BaseExpression):
            code = self._rewriter.convert_expression(node)
            if code is not None:
                self._replacements[node] = self._parse_replacement(node, code)
                self.has_changes = True
        return node not in self._replacements

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        return self._replacements.pop(original_node, updated_node)

    def _parse_replacement(self, node: cst.BaseExpression, code: str) -> cst.BaseExpression:
        ancestors = self._rewriter.source.iterate_ancestors(node)
        quotes = [item.quote for item in ancestors if isinstance(item, cst.FormattedString)]
        replacement = cst.parse_expression(f"({code})")
        if quotes == ['"']:  # Before Python 3.12, an f-string cannot contain its own quotes.
            replacement = cst.parse_expression(f"({code})".replace('"', "'"))
        if node.lpar and len(replacement.lpar) == 1:
            return replacement.with_changes(lpar=node.lpar, rpar=node.rpar)
        return replacement.with_changes(lpar=replacement.lpar[1:], rpar=replacement.rpar[:-1])
