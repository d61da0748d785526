"""Find the options of `nn.Embedding` that change its gradient and leave its output the same."""

from collections.abc import Iterator, Mapping

import numpy as np

from parity.checks import causes
from parity.checks.context import CheckContext
from parity.checks.findings import Finding
from parity.checks.lockstep.steps import StepResult
from parity.core.arrays import Array
from parity.core.distances import norm
from parity.report.blocks import Cell


def diagnose_embeddings(
    context: CheckContext, result: StepResult, when: Mapping[str, Cell]
) -> Iterator[tuple[str, list[Finding]]]:
    """Yield each tensor whose gradient mismatch the module's options explain, with the findings."""
    residuals = result.get_residuals("gradients")
    for pair in context.pairing.fitting_pairs:
        module = pair.module
        name = module.get_tensor_name("weight")
        if module.kind != "Embedding" or name not in residuals:
            continue
        keras = result.expected_gradients[name]
        torch = result.torch.gradients[name] / context.steps.gradient_scale
        limit = residuals[name].limit
        evidence = {**when, "torch": str(module)}
        location = context.forward.comparison.locations.get(module.name)
        findings = []
        index = module.options["padding_idx"]
        if index is not None and norm(keras[index] - torch[index]) > 0:
            torch[index] = keras[index]
            findings.append(causes.PADDING_INDEX.report(evidence, location, torch=index))
        if module.options["scale_grad_by_freq"] and norm(keras - torch) > limit:
            torch = torch * _estimate_token_counts(keras, torch)
            findings.append(causes.FREQUENCY_SCALING.report(evidence, location))
        if findings and norm(keras - torch) <= limit:
            yield name, findings


def _estimate_token_counts(keras: Array, torch: Array) -> Array:
    """Return the positive integer by which each row of `keras` exceeds that of `torch`."""
    keras_norms, torch_norms = (np.linalg.norm(x, axis=1, keepdims=True) for x in (keras, torch))
    ratios = np.divide(keras_norms, torch_norms, np.ones_like(keras_norms), where=torch_norms > 0)
    return np.asarray(ratios.round().clip(min=1))
