"""Check that a port that stops like Keras also evaluates and saves the same weights."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from parity.checks import causes
from parity.checks.findings import Finding
from parity.checks.simulation.learning_rates import SimulationPair
from parity.protocol.scripts import AfterFit, KerasWeights, get_stem
from parity.protocol.simulations import KerasSimulation
from parity.report.blocks import Cell

_Epochs = Collection[int | None]


def list_retained_epochs(keras: KerasSimulation, after_fit: AfterFit) -> list[int | None]:
    """Return the possible epochs of the weights that the Keras script uses after `fit`."""
    if after_fit.loaded == "unknown":
        return [keras.kept_epoch, *range(1, keras.epochs + 1)]
    if after_fit.loaded:
        return [_get_epoch(after_fit.loaded, keras)]
    if not after_fit.error or keras.checkpoint_epoch is None:
        return [keras.kept_epoch]
    return [keras.kept_epoch, keras.checkpoint_epoch]


def diagnose_retained_weights(
    pairs: Sequence[SimulationPair], after_fit: AfterFit
) -> Iterator[Finding]:
    """Yield findings on the weights used in `pairs`, whose scripts end at the same epoch."""
    if after_fit.loaded == "unknown":
        yield causes.KERAS_WEIGHTS.report(reason="it loads one of several checkpoints")
        return
    if after_fit.may_load_more:
        reason = f"without its real training, {after_fit.error}"
        yield causes.KERAS_WEIGHTS.report(reason=reason)
        return
    # Each check yields a separate finding, so that accepting one does not hide the others.
    comparisons = [_WeightsComparison(pair, after_fit) for pair in pairs]
    for check in (
        _WeightsComparison.diagnose_evaluated_weights,
        _WeightsComparison.diagnose_evaluation_mode,
        _WeightsComparison.diagnose_files,
        _WeightsComparison.diagnose_continued_weights,
    ):
        if finding := next(filter(None, map(check, comparisons)), None):
            yield finding


class _WeightsComparison:
    def __init__(self, pair: SimulationPair, after_fit: AfterFit) -> None:
        self._curve, self._keras, self._torch = pair
        self._after_fit = after_fit
        self._save_location = pair.torch.locations.get("file")
        self._saved_epochs = {file.epoch for file in pair.torch.files.values()}
        if (
            self._saved_epochs and pair.torch.last_state_dict_epoch
        ):  # It may be in an untraced file format.
            self._saved_epochs.add(pair.torch.last_state_dict_epoch)

    def diagnose_evaluated_weights(self) -> Finding | None:
        """Return a finding if Keras never evaluates the weights that the port evaluates last."""
        keras, torch = self._get_epochs(self._after_fit.evaluated), self._torch.evaluated
        if not keras or not torch:
            return None
        if keras.isdisjoint(torch) and None in torch:
            return causes.CHANGED_AFTERWARDS.report({}, torch[None])
        trained = [epoch for epoch in torch if epoch is not None]
        if trained[-1] in keras:
            return None
        evidence = self._build_evidence("epoch evaluated", keras, trained)
        if keras.isdisjoint(torch):
            return causes.EVALUATED_WEIGHTS.report(evidence, torch[trained[-1]])
        return causes.OTHER_WEIGHTS_TOO.report(evidence, torch[trained[-1]], does="evaluates")

    def diagnose_evaluation_mode(self) -> Finding | None:
        torch = self._torch
        if self._after_fit.evaluated and torch.evaluated and not torch.evaluates_in_eval_mode:
            return causes.TESTS_IN_TRAINING_MODE.report({}, next(iter(torch.evaluated.values())))
        return None

    def diagnose_files(self) -> Finding | None:
        """Return the first finding on saved files. One faulty file can fail all three checks."""
        return self._diagnose_checkpoint() or self._diagnose_stems() or self._diagnose_final_files()

    def diagnose_continued_weights(self) -> Finding | None:
        keras = self._get_epochs(filter(None, [self._after_fit.continued]))
        torch = self._torch.continued_epochs
        if not keras or not torch or keras == torch:
            return None
        evidence = self._build_evidence("epoch continued", keras, torch)
        location = self._torch.locations.get("load") or self._torch.next_training
        return causes.CONTINUED_EPOCH.report(evidence, location)

    def _diagnose_checkpoint(self) -> Finding | None:
        keras, saved, best = self._keras, self._saved_epochs, self._keras.checkpoint_epoch
        has_best = best in saved or any(epochs[0] == best for epochs in self._torch.kept_epochs)
        has_restored = keras.kept_epoch != keras.epochs and keras.kept_epoch in saved
        if not saved or not best or has_best or has_restored:
            return None
        return self._report_missing_epoch(best)

    def _diagnose_stems(self) -> Finding | None:
        """Return a finding if files with the same stem are swapped, or Keras's epoch is unsaved."""
        keras_files = self._after_fit.checkpoints | self._after_fit.saved
        keras = {stem: _get_epoch(weights, self._keras) for stem, weights in keras_files.items()}
        files = self._torch.files
        torch = {get_stem(name): files[name].epoch for name in files if isinstance(name, str)}
        stems = [stem for stem in keras if stem in torch and torch[stem] != keras[stem]]
        evidence: dict[str, Cell] = {}
        for stem in stems:
            if (epoch := keras[stem]) and epoch not in self._saved_epochs:
                return self._report_missing_epoch(epoch)
            evidence |= self._build_evidence(f"epoch in {stem}", [epoch], [torch[stem]])
        is_swapped = stems and {keras[stem] for stem in stems} == {torch[stem] for stem in stems}
        return causes.SWAPPED_FILES.report(evidence, self._save_location) if is_swapped else None

    def _diagnose_final_files(self) -> Finding | None:
        files = self._torch.files
        keras = self._get_epochs(self._after_fit.saved.values())
        torch = {file.epoch for file in files.values() if file.is_after_training}
        if not keras or not files:
            return None
        all_keras = keras | self._get_epochs(self._after_fit.checkpoints.values())
        # A port may write fewer files than Keras. With as many, they must cover every epoch.
        missing = keras - self._saved_epochs
        has_as_many = bool(torch) and len(files) >= len(all_keras)
        if missing and (has_as_many or self._saved_epochs.isdisjoint(all_keras)):
            return self._report_missing_epoch(min(missing))
        at_end = {*torch, self._torch.last_state_dict_epoch}
        if torch and all_keras.isdisjoint(at_end) and None not in torch:
            evidence = self._build_evidence("epoch saved at the end", keras, torch)
            return causes.OTHER_WEIGHTS_TOO.report(evidence, self._save_location, does="saves")
        return None

    def _report_missing_epoch(self, epoch: int) -> Finding:
        evidence = self._build_evidence("epoch in the file", [epoch], self._saved_epochs)
        return causes.SAVED_WEIGHTS.report(evidence, self._save_location)

    def _build_evidence(self, label: str, keras: _Epochs, torch: _Epochs) -> dict[str, Cell]:
        expected, actual = (", ".join(sorted(map(str, epochs))) for epochs in (keras, torch))
        evidence = self._curve.to_evidence(self._keras.epochs)
        return evidence | {label: f"keras {expected}, torch {actual}"}

    def _get_epochs(self, sources: Iterable[KerasWeights]) -> set[int]:
        epochs = (_get_epoch(weights, self._keras) for weights in sources)
        return {epoch for epoch in epochs if epoch is not None}


def _get_epoch(weights: KerasWeights, keras: KerasSimulation) -> int | None:
    return {"final": keras.kept_epoch, "best": keras.checkpoint_epoch, "last": keras.epochs}.get(
        weights
    )
