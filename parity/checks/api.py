"""Check a port against live Keras, or against a recording of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from parity import recording, sides
from parity.checks.context import TrainingSetup
from parity.checks.function_loop import FunctionLoop
from parity.checks.pipeline import run_pipeline, validate_accept
from parity.checks.protocols import KerasSide, TorchPort, TorchSide
from parity.checks.report import PortReport
from parity.core.errors import InputError
from parity.core.files import FilePath, check_output_path
from parity.protocol.reference import Reference
from parity.protocol.workload import DEFAULT_BATCH_SIZE, FitOptions, Workload
from parity.report.progress import Progress, open_progress_line


def check_port(
    keras_model: Any,
    torch_model: Any,
    *,
    optimizer: Any,
    train_step: Callable[..., Any],
    validate: Callable[..., Any] | None = None,
    train: Any,
    validation: Any = None,
    batch_size: int | None = None,
    epochs: int = 20,
    callbacks: Sequence[Any] = (),
    validation_split: float = 0.0,
    class_weight: Mapping[int, float] | None = None,
    sample_weight: Any = None,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_freq: int | list[int] = 1,
    validation_batch_size: int | None = None,
    mapping: Mapping[str, str] | None = None,
    accept: Iterable[str] = (),
) -> PortReport:
    """Train `torch_model` in lockstep with `keras_model`, and report each difference with a fix.

    `keras_model` trains through `fit`. The port repeats each training step from Keras's weights.
    Your objects and files are unchanged after the call.

    Args:
        keras_model: the compiled Keras model. Training starts from its current weights.
        torch_model: the PyTorch port, with the weights from its initialization.
        optimizer: the torch optimizer that `train_step` uses.
        train_step: a function that runs one complete update on a batch and returns the loss.
        validate: a function that takes a sequence of batches and returns `{"val_loss": ...}`.
        train: `(x, y)`, `(x, y, weights)`, or anything that `fit` takes as `x`.
        validation: anything that `fit` takes as `validation_data`.
        epochs: the maximum number of epochs to compare. 0 compares only the first step.
        batch_size: the number of samples per training batch, for array data, as in `fit`.
        callbacks: the Keras callbacks that you pass to `fit`, such as `EarlyStopping`.
        validation_split: the fraction of `train`, taken from its end, to use for validation.
        class_weight: the weight of each class in Keras's loss.
        sample_weight: the weight of each training sample.
        steps_per_epoch: the number of batches per epoch.
        validation_steps: the number of batches per validation.
        validation_freq: the validation interval in epochs, or a list of the epochs to validate.
        validation_batch_size: the number of samples per validation batch, for array data.
        mapping: Keras layer names to torch module names, where the pairing is ambiguous.
        accept: names of findings or stages to report without failing the check.
    """
    options = FitOptions(
        batch_size, epochs, validation_split, steps_per_epoch, validation_steps, validation_freq,
        validation_batch_size,
    )  # fmt: skip
    accepted = validate_accept(accept)
    sides.require_frameworks("keras", "torch")
    keras: KerasSide = sides.load_module("keras", "probes")
    torch: TorchSide = sides.load_module("torch", "_checks.port")
    # A loader shuffles with torch's random state.
    with open_progress_line() as progress, torch.preserve_random_state(torch_model):
        workload = Workload(
            train, validation, options, keras.open_stream, sample_weight, class_weight
        )
        code = _validate_user_code(optimizer, train_step, validate, workload)
        with (
            keras.open_reference(keras_model, workload, callbacks) as reference,
            torch.open_port(torch_model, *code, workload.get_probe_batch()) as port,
        ):
            workload.follows_keras_2 = reference.release.startswith(("keras-2.", "tf-keras-"))
            return _check_functions(reference, port, workload, mapping, accepted, progress)


def record_port(
    keras_model: Any,
    *,
    out: FilePath,
    train: Any,
    validation: Any = None,
    batch_size: int = 32,
    epochs: int = 20,
    callbacks: Sequence[Any] = (),
    validation_split: float = 0.0,
    class_weight: Mapping[int, float] | None = None,
    sample_weight: Any = None,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_freq: int | list[int] = 1,
    overwrite: bool = False,
) -> None:
    """Record the training of `keras_model` in `out`, for `verify_port`. torch is not required.

    Args:
        keras_model: the compiled Keras model. Training starts from its current weights.
        out: the file to write.
        train: the training arrays, as `(x, y)` or `(x, y, weights)`.
        validation: the validation arrays, in the same format as `train`.
        epochs: the maximum number of epochs to record.
        batch_size: the number of samples per training batch, for array data, as in `fit`.
        callbacks: the Keras callbacks that you pass to `fit`, such as `EarlyStopping`.
        validation_split: the fraction of `train`, taken from its end, to use for validation.
        class_weight: the weight of each class in Keras's loss.
        sample_weight: the weight of each training sample.
        steps_per_epoch: the number of batches per epoch.
        validation_steps: the number of batches per validation.
        validation_freq: the validation interval in epochs, or a list of the epochs to validate.
        overwrite: whether to replace `out` if the file exists.
    """
    check_output_path(out, overwrite)
    batch_size = DEFAULT_BATCH_SIZE if batch_size is None else batch_size
    options = FitOptions(
        batch_size, epochs, validation_split, steps_per_epoch, validation_steps, validation_freq
    )
    workload = Workload(
        train, validation, options, recording.reject_stream, sample_weight, class_weight
    )
    keras: KerasSide = sides.load_module("keras", "probes")
    with (
        open_progress_line() as progress,
        keras.open_reference(keras_model, workload, callbacks) as reference,
    ):
        recorded = recording.record(reference, workload, progress)
    recording.write(recorded, out, overwrite)


def verify_port(
    path: FilePath,
    torch_model: Any,
    *,
    optimizer: Any,
    train_step: Callable[..., Any],
    validate: Callable[..., Any] | None = None,
    train: Any,
    validation: Any = None,
    sample_weight: Any = None,
    mapping: Mapping[str, str] | None = None,
    accept: Iterable[str] = (),
) -> PortReport:
    """Run `check_port` on `torch_model` against the recording at `path`, without TensorFlow.

    Args:
        path: the file that `record_port` wrote.
        torch_model: the PyTorch port, with the weights from its initialization.
        optimizer: the torch optimizer that `train_step` uses.
        train_step: a function that runs one complete update on a batch and returns the loss.
        validate: a function that takes a sequence of batches and returns `{"val_loss": ...}`.
        train: the training arrays that were passed to `record_port`.
        validation: the validation arrays that were passed to `record_port`, if any.
        sample_weight: the sample weights that were passed to `record_port`, if any.
        mapping: Keras layer names to torch module names, where the pairing is ambiguous.
        accept: names of findings or stages to report without failing the check.
    """
    accepted = validate_accept(accept)
    reference = recording.read(path, train, validation, sample_weight)
    workload = reference.workload
    torch: TorchSide = sides.load_module("torch", "_checks.port")
    code = _validate_user_code(optimizer, train_step, validate, workload)
    with (
        open_progress_line() as progress,
        torch.open_port(torch_model, *code, workload.get_probe_batch()) as port,
    ):
        return _check_functions(reference, port, workload, mapping, accepted, progress)


def _check_functions(
    reference: Reference,
    port: TorchPort,
    workload: Workload,
    mapping: Mapping[str, str] | None,
    accept: frozenset[str],
    progress: Progress,
) -> PortReport:
    setup = TrainingSetup(
        workload.get_probe_batch(),
        workload.epochs,
        workload.steps_per_epoch,
        workload.validation_batches,
        mapping or {},
    )
    loop = FunctionLoop(workload, progress)
    report = run_pipeline(reference, port, setup, loop, accept, progress)
    torch: TorchSide = sides.load_module("torch", "_checks.port")
    return replace(report, versions={**report.versions, **torch.get_versions()})


def _validate_user_code(
    optimizer: Any, train_step: Any, validate: Any, workload: Workload
) -> tuple[Any, Any, Any]:
    if optimizer is None:
        raise InputError("optimizer must be the torch optimizer that train_step uses, not None.")
    if validate is None and workload.validation is not None:
        raise InputError("validate is None, but there is validation data. Pass your function.")
    return optimizer, train_step, validate
