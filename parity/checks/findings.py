"""A finding as typed data: its cause, parameters and location. Only `render` produces text."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from string import Formatter
from typing import Any, Literal, get_args

from parity.protocol.torch_records import SourceLocation
from parity.report.blocks import Cell
from parity.report.findings import ReportedFinding, Verdict

StageName = Literal[
    "data", "initialization", "weights", "forward", "loss", "gradients", "update", "statistics",
    "validation", "stopping",
]  # fmt: skip
STAGE_NAMES: tuple[StageName, ...] = get_args(StageName)

Terms = Mapping[str, str]
"""The template terms for the parts of the port. A capitalized key begins a sentence."""
Snippet = str | Callable[[Terms], str]
"""The code of a fix, or a function that writes it with the variable names in the `Terms`."""
_DEFAULT_NAMES = {
    "model": "model",
    "optimized_model": "model",
    "step_model": "model",
    "optimizer": "optimizer",
    "step_optimizer": "optimizer",
    "optimizer_assignment": "optimizer =",
    "scheduler": "scheduler",
}
"""The port's variables. `optimized_` is where its optimizer is built, and `step_` in its step."""
FUNCTION_TERMS = {
    **_DEFAULT_NAMES,
    "train_step": "train_step",
    "Train_step": "train_step",
    "validate": "validate",
    "Validate": "validate",
    "port_does_not": "train_step and validate do not. The port's epoch loop may",
}
SCRIPT_TERMS = {
    **_DEFAULT_NAMES,
    "train_step": "the training step",
    "Train_step": "The training step",
    "validate": "the validation",
    "Validate": "The validation",
    "port_does_not": "the port does not",
}


@dataclass(frozen=True)
class Cause:
    """The template of a finding. Its strings may contain `{fields}` for parameters and `Terms`."""

    stage: StageName | None
    """The stage of the finding, or `None` to use the finding's `stage` parameter."""
    name: str
    message: str
    fix: str
    verdict: Verdict = "different"
    is_script_only: bool = False
    is_default: bool = False
    """Whether every finding of this cause comes from a default that differs between frameworks."""

    def report(
        self,
        evidence: Mapping[str, Cell] | None = None,
        location: SourceLocation | None = None,
        /,
        snippet: Any = "",
        **parameters: Any,
    ) -> "Finding":
        """Return a finding of this cause, without the entries of `evidence` that are `None`."""
        evidence = {label: value for label, value in (evidence or {}).items() if value is not None}
        location = location._replace(module=None) if location and location.file else None
        return Finding(self, parameters, evidence, location, snippet, is_default=self.is_default)


@dataclass(frozen=True)
class Finding:
    cause: Cause
    parameters: Mapping[str, Any]
    evidence: Mapping[str, Cell]
    location: SourceLocation | None
    snippet: Snippet
    tensors: Sequence[str] = ()
    """The names of the affected port tensors, used to locate the finding in a script."""
    is_default: bool = False
    """Whether both sides keep their framework's default, so the user's code has no fault."""
    component: str | None = None
    """The module or optimizer that the fix changes, if another finding's fix may replace it."""
    replaces_component: bool = False
    fix: str | None = None
    """The template that overrides `cause.fix`."""
    former_name: str | None = None
    """The name in earlier releases, which `accept` still takes."""

    @property
    def stage(self) -> StageName:
        return self.cause.stage or self.parameters["stage"]

    @property
    def is_unexplained(self) -> bool:
        return self.cause.name == "unknown"

    @property
    def key(self) -> Hashable:
        """A key that is equal for findings of the same fault, regardless of evidence and fix."""
        fields = (field for _, field, _, _ in Formatter().parse(self.cause.message) if field)
        return self.cause, *(str(self.parameters.get(field)) for field in fields)

    def with_tensors(self, names: Sequence[str]) -> "Finding":
        evidence = {**self.evidence, "parameters": ", ".join(names)}
        return replace(self, evidence=evidence, tensors=names)

    def with_optimizer(self, is_replaced: bool) -> "Finding":
        return replace(self, component="optimizer", replaces_component=is_replaced)

    def with_module(self, name: str, is_replaced: bool = False) -> "Finding":
        return replace(self, component=f"module {name}", replaces_component=is_replaced)

    def render(self, terms: Terms) -> ReportedFinding:
        fields = {**terms, **self.parameters}
        return ReportedFinding(
            stage=self.stage,
            name=self.cause.name.format_map(fields).replace("_", "-"),
            cause=self.cause.message.format_map(fields),
            fix=(self.fix or self.cause.fix).format_map(fields),
            evidence=self.evidence,
            snippet=self.snippet(terms) if callable(self.snippet) else self.snippet,
            is_default=self.is_default,
            verdict=self.cause.verdict,
            file=self.location.file if self.location else None,
            line=self.location.line if self.location else None,
        )
