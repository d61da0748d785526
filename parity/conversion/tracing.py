"""Run the Keras script in the check's sandbox, to learn the values of its expressions."""

from collections.abc import Sequence
from pathlib import Path

from parity.checks.scripts.commands import CheckCommand
from parity.checks.scripts.report import ScriptReport
from parity.checks.scripts.supervisor import Supervisor
from parity.protocol.script_trace import ScriptTrace

_MODULE = "keras_side.conversion"


class _ConvertCommand(CheckCommand):
    def _list_operands(self, names: Sequence[str], has_modules: bool) -> list[str]:
        return ["convert", names[0], "--out", names[1]]


class TraceSupervisor(Supervisor):
    def trace_original(self) -> ScriptTrace | ScriptReport:
        """Return the trace, or an inconclusive report. Raise `InputError` if the script fails."""
        self.show_progress(f"running {Path(self.request.keras.path).name}")
        return self._supervise([self.request.keras], _MODULE)

    @property
    def _command(self) -> CheckCommand:
        return _ConvertCommand(self.request, self.keras_python, self.timeout)
