"""Pair the trainings of the torch script with the calls of `fit`, in order, and check each pair."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path

from parity.checks import causes
from parity.checks.findings import Finding
from parity.checks.scripts.protocols import TracedScript
from parity.checks.scripts.remote_keras import RemoteKeras, request_fit_shape
from parity.checks.scripts.report import ScriptReport, combine_reports, create_inconclusive_report
from parity.checks.scripts.script_loop import ScriptLoop, report_unsupported_script
from parity.checks.scripts.training_check import check_training
from parity.checks.simulation.earlier_trainings import EarlierTrainings
from parity.core.errors import InputError
from parity.protocol.channel import Channel
from parity.protocol.messages import SkipFit
from parity.protocol.scripts import (
    KerasFit,
    Request,
    SampleCollection,
    UnsupportedScriptError,
)
from parity.protocol.torch_records import SourceLocation
from parity.report.blocks import format_count
from parity.report.progress import Progress
from parity.runner.script import ScriptError

_MAX_TRAININGS = 100
_SAMPLE_COLLECTION_BUDGET = 8000


class _UnpairedError(Exception):
    """Raised when one script has a training, at `location`, that the other lacks."""

    def __init__(self, location: SourceLocation, other_path: str) -> None:
        self.location = location
        self.other_path = other_path


class TrainingSequence:
    def __init__(self, request: Request, peer: Channel, progress: Progress) -> None:
        self._request = request
        self._peer = peer
        self._progress = progress
        self._budget = math.inf if request.full else _SAMPLE_COLLECTION_BUDGET
        self._earlier = EarlierTrainings()
        self._reports: list[ScriptReport] = []
        self._selected = request.fit or request.torch_training
        """The number of the only training that is reported, or `None` for all."""
        self._keras: RemoteKeras | None = None
        if (self._selected or 1) == 1:  # Keras reads its samples while the port starts.
            self._keras = RemoteKeras(peer, self._budget)

    def check_trainings(self, open_first_training: Callable[[], TracedScript]) -> ScriptReport:
        try:
            self._check_pairs(self._skip_unpaired_trainings(open_first_training()))
        except UnsupportedScriptError as error:
            if self._keras:
                self._keras.finish()  # An error of the Keras script takes precedence.
            self._add_failure(report_unsupported_script(self._request, error, "update"))
        except _UnpairedError as error:
            # The findings are dropped, because the trainings may have been paired wrongly.
            count = format_count(len(self._reports), "training")
            other = Path(error.other_path).name
            finding = causes.UNPAIRED_TRAINING.report({}, error.location, other=other, count=count)
            return create_inconclusive_report(finding)
        return self._reports[-1] if self._selected else combine_reports(self._reports)

    def _skip_unpaired_trainings(self, script: TracedScript) -> TracedScript:
        """Skip to the selected pair if its two numbers differ. Return the port's training."""
        fit_number = self._selected or 1
        torch_number = self._request.torch_training or fit_number
        if not self._request.torch_training and fit_number > 1:
            torch_number = fit_number if script.is_followed(request_fit_shape(self._peer)) else 1
        if torch_number == fit_number:
            return script
        self._selected = 1
        for _ in range(fit_number - 1):
            self._peer.send(SkipFit())
        fit = self._wait_for_fit(script).fit
        for count in range(1, torch_number):
            self._earlier.has_trained = True
            next_script = script.skip_training(fit.shape, is_cut_short=True)
            if next_script is None:
                name = Path(self._request.torch.path).name
                trainings = format_count(count, "training")
                raise InputError(f"{name} has only {trainings}. Pass a smaller --torch-training.")
            script = next_script
        return script

    def _check_pairs(self, script: TracedScript) -> None:
        for number in itertools.count(1):
            keras = self._wait_for_fit(script)
            self._show_progress("the data")
            script, collection = self._skip_preliminary_trainings(script, keras.fit)
            report, loop = check_training(
                self._request, keras, script, collection, self._earlier, self._show_progress
            )
            self._reports.append(report)
            self._earlier.has_trained |= bool(report.steps)
            if number == self._selected:
                loop.raise_late_error()
                return
            try:
                next_script = self._open_next_pair(loop)
            except ScriptError as error:
                if not keras.finish().next_fit:
                    raise
                self._add_unreached(keras.finish().next_fit, error.summary)
                return
            if next_script is None:
                return
            script = next_script

    def _open_next_pair(self, loop: ScriptLoop) -> TracedScript | None:
        """Advance both scripts. Return the port's next training, if there is a pair to check."""
        after_fit = loop.keras.finish()
        if after_fit.error or not after_fit.next_fit:
            later = loop.script.finish_script() or loop.next_training
            loop.raise_late_error()
            if after_fit.error and (location := after_fit.next_fit or later):
                self._add_unreached(location, after_fit.error)
            elif self._selected:
                name, count = Path(self._request.keras.path).name, len(self._reports)
                calls = format_count(count, "call")
                raise InputError(f"{name} makes only {calls} of fit. Pass a smaller --fit.")
            elif later:
                raise _UnpairedError(later, self._request.keras.path)
            return None
        if len(self._reports) == _MAX_TRAININGS:
            self._add_unreached(after_fit.next_fit, f"it checks at most {_MAX_TRAININGS} trainings")
            return None
        self._keras = RemoteKeras(self._peer, self._budget)
        self._show_progress("the end of the previous training")
        script = loop.script.finish_training(loop.final_request)
        if script is None:
            raise _UnpairedError(after_fit.next_fit, self._request.torch.path)
        return script

    def _skip_preliminary_trainings(
        self, script: TracedScript, fit: KerasFit
    ) -> tuple[TracedScript, SampleCollection]:
        while True:
            collection = script.collect_samples(self._budget, fit.shape, bool(fit.validation))
            if not _is_preliminary(collection, fit):
                return script, collection
            self._earlier.has_trained = True
            next_script = script.skip_training(fit.shape, is_cut_short=False)
            if next_script is None:
                raise UnsupportedScriptError("it ends after a trial training", script.location)
            script = next_script

    def _wait_for_fit(self, script: TracedScript) -> RemoteKeras:
        self._keras = self._keras or RemoteKeras(self._peer, self._budget)
        self._show_progress("waiting for the Keras script's fit")
        self._keras.wait_for_fit(script.describe_image_loading)
        return self._keras

    def _add_unreached(self, location: SourceLocation | None, reason: str) -> None:
        self._add_failure(causes.UNREACHED_TRAINING.report({}, location, reason=reason))

    def _add_failure(self, finding: Finding) -> None:
        self._reports.append(create_inconclusive_report(finding))

    def _show_progress(self, text: str) -> None:
        self._progress(f"training {len(self._reports) + 1}: {text}" if self._reports else text)


def _is_preliminary(collection: SampleCollection, fit: KerasFit) -> bool:
    """Return whether `collection` is of a trial backward pass or a learning-rate finder."""
    if not collection.is_followed or collection.passes:
        return False
    rates = collection.rates
    is_sweep = len(rates) > 2 and all(a < b for a, b in itertools.pairwise(rates))
    is_finder = not collection.has_epoch_loop or (is_sweep and fit.validation is not None)
    return not rates or (is_finder and fit.options.epochs > 1)
