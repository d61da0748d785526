"""Each injected fault is reported at its stage, with no other finding."""

import functools

import pytest

import parity
from tests.helpers import ports
from tests.helpers.marks import mark_repeated_kinds_slow

MODELS_BY_FAULT = {
    ("forward", "activation"): ["mlp", "cnn", "residual", "attention"],
    ("forward", "padding"): ["cnn", "residual"],
    ("forward", "normalization-epsilon"): ["cnn", "residual", "attention"],
    ("forward", "dropout-rate"): ["mlp", "cnn", "attention"],
    ("loss", "softmax-twice"): ["cnn", "lstm", "attention"],
    ("loss", "broadcast"): ["mlp", "residual"],
    ("loss", "sum-for-mean"): ["mlp", "cnn", "lstm"],
    ("loss", "missing-regularizer"): ["mlp", "residual"],
    ("gradients", "missing-zero-grad"): ["mlp", "cnn", "lstm"],
    ("update", "learning-rate"): ["mlp", "cnn", "attention"],
    ("update", "epsilon-placement"): ["mlp", "cnn", "lstm"],
    ("update", "rho"): ["mlp", "residual"],
    ("update", "l2-for-decoupled-decay"): ["cnn", "attention"],
    ("update", "missing-clipping"): ["mlp", "lstm"],
    ("update", "second-bias"): ["lstm", "attention"],
    ("statistics", "batchnorm-momentum"): ["cnn", "residual"],
    ("statistics", "batchnorm-variance"): ["cnn", "residual"],
    ("validation", "missing-eval"): ["mlp", "cnn", "residual"],
    ("validation", "missing-train"): ["mlp", "cnn", "residual"],
    ("validation", "mean-of-batch-means"): ["mlp", "cnn", "lstm"],
}
STAGE_BY_FAULT = {name: stage for stage, name in MODELS_BY_FAULT}
FAULT_PAIRS = [
    ("cnn", "activation", "normalization-epsilon"),
    ("cnn", "padding", "softmax-twice"),
    ("cnn", "batchnorm-momentum", "batchnorm-variance"),
    ("cnn", "missing-zero-grad", "learning-rate"),
    ("cnn", "activation", "mean-of-batch-means"),
    ("mlp", "broadcast", "missing-regularizer"),
    ("mlp", "rho", "missing-clipping"),
    ("mlp", "activation", "dropout-rate"),
    ("residual", "padding", "activation"),
    ("residual", "missing-eval", "mean-of-batch-means"),
    ("lstm", "second-bias", "sum-for-mean"),
    ("attention", "softmax-twice", "missing-train"),
]


@pytest.fixture(scope="module")
def fault_checker(tmp_path_factory):
    """Return a function that checks a faulty port. Each Keras model is recorded only once."""
    directory = tmp_path_factory.mktemp("recordings")

    @functools.cache
    def record_model(model):
        original = ports.build_original(model)
        parity.record_port(
            original.model, out=directory / model, **original.get_arguments(epochs=0)
        )
        return {"train": original.train, "validation": original.validation}

    def check_faults(model, *faults):
        port, data = ports.build_port(model, *faults), record_model(model)
        report = parity.verify_port(directory / model, port, **port.get_training_code(), **data)
        return [(finding.stage, finding.name) for finding in report.findings], report

    return check_faults


def get_expected_findings(model, *faults):
    names = set(faults)
    if "l2-for-decoupled-decay" in names:  # L2 needs torch.optim, whose epsilon differs too.
        names.add("epsilon-placement")
    findings = {(STAGE_BY_FAULT[name], name) for name in names}
    if "epsilon-placement" in names:  # torch.optim needs a dense embedding.
        of_embedding = {"lstm": "uncompared-tokens", "attention": "sparse-gradient"}
        findings |= {("update", of_embedding[model])} if model in of_embedding else set()
    return findings


CASES = {f"{m}-{name}": (m, name) for (_, name), models in MODELS_BY_FAULT.items() for m in models}


@pytest.mark.parametrize(("model", "fault"), mark_repeated_kinds_slow(CASES, lambda _, name: name))
def test_injected_fault_is_reported_at_its_stage(fault_checker, model, fault):
    findings, report = fault_checker(model, fault)
    assert set(findings) == get_expected_findings(model, fault), str(report)
    assert len(findings) == len(get_expected_findings(model, fault)), str(report)
    assert report.verdict == "different"


@pytest.mark.parametrize(("model", "first", "second"), FAULT_PAIRS)
def test_two_faults_are_reported_in_stage_order(fault_checker, model, first, second):
    findings, report = fault_checker(model, first, second)
    assert set(findings) == get_expected_findings(model, first, second), str(report)
    stage_order = list(report.stages)
    assert findings == sorted(findings, key=lambda finding: stage_order.index(finding[0]))
