"""Diagnose operations without weights, reporting only faults that reproduce the port's values."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from parity.checks import causes, tolerances
from parity.checks.diagnosis.segments import Segment
from parity.checks.findings import Finding
from parity.checks.matching.layouts import Alignment, align, is_equivalent
from parity.core.arrays import Array
from parity.core.distances import compute_norm_error
from parity.equivalents import weightless
from parity.equivalents.activations import get_activation
from parity.equivalents.descriptions import LayerCall
from parity.equivalents.layers.recurrent import format_masked_call, get_last_layer_state
from parity.protocol.torch_records import Operation

_MASKED_SCORE = -1e4


def diagnose_operations(segment: Segment) -> Iterator[Finding]:
    """Yield the faults that show in one operation, whatever differs before it."""
    yield from _diagnose_resampling(segment)
    yield from islice(_diagnose_time_step(segment), 1)
    yield from islice(_diagnose_attention_scale(segment), 1)


def diagnose_end_values(segment: Segment) -> Finding | None:
    """Return a fault that explains the values at the end of `segment`, if it is the only one."""
    searches = _diagnose_global_pooling, diagnose_mask, _diagnose_scaling, _diagnose_pixel_shuffle
    return next((finding for search in searches for finding in search(segment)), None)


def _diagnose_resampling(segment: Segment) -> Iterator[Finding]:
    """Report a pooling or upsampling whose input matches Keras's and whose output differs."""
    # A skip connection can bring the result of an operation in an earlier segment.
    for operation in segment.local_operations if segment.is_sequential() else segment.operations:
        calls = []
        for call in segment.keras_calls[::-1]:
            is_pooling = weightless.get_pooling_kind(call) and "pool" in operation.name
            is_upsampling = weightless.is_upsampling(call) and operation.name == "interpolate"
            if not (is_pooling or is_upsampling) or weightless.is_global_pooling(call):
                continue
            if is_equivalent(call.input, operation.input):
                calls.append(call)
        # Several layers may pool the same input.
        if calls and not any(is_equivalent(call.output, operation.output) for call in calls):
            yield _report_resampling(calls[0], operation)


def _report_resampling(call: LayerCall, operation: Operation) -> Finding:
    evidence = {"keras": str(call), "torch": operation.location.module or operation.name}
    if weightless.is_upsampling(call):
        if code := weightless.format_upsampling_code(call):
            return causes.UPSAMPLING.report(evidence, operation.location, code=code)
        size, mode = call.config["size"], repr(call.config["interpolation"])
        return causes.INTERPOLATION.report(evidence, operation.location, size=size, keras=mode)
    code = weightless.format_pooling_code(call)
    kind = weightless.get_pooling_kind(call)
    if str(kind) in operation.name:
        return causes.POOLING_PADDING.report(evidence, operation.location, code=code)
    fields = {"keras": kind, "torch": operation.name, "code": code}
    return causes.POOLING_KIND.report(evidence, operation.location, **fields)


def _diagnose_global_pooling(segment: Segment) -> Iterator[Finding]:
    for call in segment.local_calls:
        if not weightless.is_global_pooling(call) or call.input is None:
            continue
        axes = weightless.get_pooled_axes(call)
        expected = weightless.get_global_reduction(call)
        for name, reduce in weightless.REDUCTIONS.items():
            if name != expected and _is_in_port(segment, reduce(call.input, axis=axes)):
                code = f"x.{expected}(dim) over the {len(axes)} pooled axes"
                fields = {"keras": expected, "torch": name, "code": code}
                yield causes.POOLING_KIND.report({"keras": str(call)}, segment.location, **fields)


def _diagnose_time_step(segment: Segment) -> Iterator[Finding]:
    run = segment.start
    if run is None or not run.is_paired or len(run.recurrent_outputs) < 2:
        return
    call = run.calls[-1]
    if call.config["return_sequences"]:
        return
    options = run.module.options
    sequence, *states = run.recurrent_outputs
    if run.alignment is None or sequence.ndim != 3:  # A packed sequence has no time axis.
        return
    steps = sequence if options["batch_first"] else sequence.swapaxes(0, 1)
    code = "torch.cat([h[-2], h[-1]], 1)" if options["bidirectional"] else "h[-1]"
    candidates = {
        "the first time step": steps[:, 0],
        "the last time step of both directions": steps[:, -1],
        "the mean over time": steps.mean(1),
        "the last sample in place of the last time step": steps[-1],
    }
    if len(states) == 2:
        candidates["the cell state"] = get_last_layer_state(run.module, states[1])
    for label, values in candidates.items():
        if not is_equivalent(run.output, values) and _is_in_port(segment, values):
            evidence = {"keras": str(call), "torch": str(run.module)}
            yield causes.TIME_STEP.report(evidence, run.location, torch=label, code=code)


def _diagnose_attention_scale(segment: Segment) -> Iterator[Finding]:
    softmaxes = [op for op in segment.local_operations if op.name == "softmax"]
    for call in segment.local_calls:
        activation = get_activation(call)
        if activation is None or activation.name != "softmax" or call.input is None:
            continue
        for operation in softmaxes:
            if operation.input.size != call.input.size:
                continue
            keras = call.input.ravel()
            torch = operation.input.ravel()
            unmasked = (keras > _MASKED_SCORE) & (torch > _MASKED_SCORE)
            if factor := _fit_factor(keras[unmasked], torch[unmasked]):
                cause = causes.ATTENTION_SCALE
                yield cause.report({"keras": str(call)}, operation.location, factor=f"{factor:.6g}")


def diagnose_mask(segment: Segment) -> Iterator[Finding]:
    """Yield a finding if only Keras applies a mask in `segment`, so only unmasked samples agree."""
    run = segment.end
    if run is None or run.alignment is None or run.output is None or run.calls[-1].output is None:
        return
    calls = segment.comparison.step.calls
    inside = calls[calls.index(run.calls[0]) : calls.index(run.calls[-1]) + 1]
    # Layers such as Dense only propagate a mask.
    masked_calls = [call for call in (*segment.local_calls, *inside) if call.mask is not None]
    if not masked_calls:
        return
    call = masked_calls[-1]
    assert call.mask is not None
    keras = run.calls[-1].output
    torch = _to_keras_layout(run.alignment, keras, run.output)
    is_unmasked = np.asarray(call.mask.reshape(len(call.mask), -1).all(1))
    if len(is_unmasked) != len(keras) or is_unmasked.all():
        return
    if is_unmasked.any():
        error = compute_norm_error(keras[is_unmasked], torch[is_unmasked])
        is_confirmed = error <= tolerances.LAYER_OUTPUT
    else:
        is_confirmed = not segment.has_mask
    if is_confirmed:
        masked = f"{(~is_unmasked).sum()} of {len(is_unmasked)} samples"
        evidence = {"keras": str(call), "masked": masked}
        yield causes.LOST_MASK.report(evidence, run.location, snippet=format_masked_call(call))


def _diagnose_scaling(segment: Segment) -> Iterator[Finding]:
    run = segment.end
    if run is None or run.input is None:
        return
    calls = segment.local_calls
    is_padded = not run.input_alignment and calls and calls[-1].kind.startswith("ZeroPadding")
    keras = calls[-1].input if is_padded else run.calls[0].input
    alignment = align(keras, run.input) if is_padded else run.input_alignment
    if keras is None or alignment is None or keras.dtype.kind != "f":
        return
    torch = _to_keras_layout(alignment, keras, run.input)
    if segment.start and all(call.kind not in ("Normalization", "Rescaling") for call in calls):
        if factor := _fit_factor(keras.ravel(), torch.ravel()):
            position = segment.describe_position()
            yield causes.SCALE.report(position, run.location, factor=f"{factor:.6g}")
        return
    # Inputs are scaled and shifted as a whole, or channel by channel.
    for channels in (1, keras.shape[-1]):
        affine = _fit_affine(keras.reshape(-1, channels), torch.reshape(-1, channels))
        if affine is not None:
            evidence = {"keras": _summarize_values(keras), "torch": _summarize_values(torch)}
            scale, shift = map(_format_numbers, affine)
            yield causes.INPUT_SCALING.report(evidence, run.location, factor=scale, shift=shift)


def _diagnose_pixel_shuffle(segment: Segment) -> Iterator[Finding]:
    for operation in segment.local_operations:
        if operation.name == "pixel_shuffle":
            yield causes.PIXEL_SHUFFLE.report(segment.describe_position(), operation.location)


def _is_in_port(segment: Segment, values: Array) -> bool:
    """Return whether `values` are the input of the next module, or of a dropout before it."""
    inputs = [pair.torch.input for pair in segment.random_ops]
    inputs += [segment.end.input] if segment.end else segment.comparison.outputs.values()
    return any(is_equivalent(values, array) for array in inputs)


def _to_keras_layout(alignment: Alignment, keras: Array, torch: Array) -> Array:
    indices = alignment.layout.apply(np.arange(keras.size).reshape(keras.shape), torch.shape)
    result = np.empty(keras.size, torch.dtype)
    result[indices] = torch
    return result.reshape(keras.shape)


def _fit_factor(keras: Array, torch: Array) -> float | None:
    """Return the factor from `keras` to `torch`, or `None` if no factor other than 1 fits."""
    size = float(np.square(keras, dtype=float).sum())
    factor = float(np.multiply(keras, torch, dtype=float).sum()) / size if size else 0.0
    if not factor or abs(factor - 1) <= tolerances.LAYER_OUTPUT:
        return None
    return factor if compute_norm_error(keras * factor, torch) <= tolerances.LAYER_OUTPUT else None


def _fit_affine(keras: Array, torch: Array) -> tuple[Array, Array] | None:
    """Return the factor and shift of each column that map `torch` to `keras`, if they exist."""
    keras = keras.astype(float)
    torch = torch.astype(float)
    variance = torch.var(0)
    if len(torch) < 3 or not variance.all():
        return None
    factor = ((keras - keras.mean(0)) * torch).mean(0) / variance
    shift = keras.mean(0) - factor * torch.mean(0)
    if not compute_norm_error(torch * factor + shift, keras) <= tolerances.LAYER_OUTPUT:
        return None
    is_rounding = np.abs(shift) < 1e-6 * np.abs(keras).max()
    return factor, np.where(is_rounding, 0, shift)


def _format_numbers(values: Array) -> str:
    texts = [f"{value:.7g}" for value in values]
    return texts[0] if len(texts) == 1 else f"torch.tensor([{', '.join(texts)}])"


def _summarize_values(values: Array) -> str:
    return f"from {values.min():.4g} to {values.max():.4g}, mean {values.mean():.4g}"
