"""Convert Keras's losses and metrics to expressions over the outputs and the targets."""

from collections.abc import Mapping
from typing import NamedTuple


class Formula(NamedTuple):
    """Code with the fields `{y}` for the targets, `{p}` for the outputs, and one per option."""

    code: str
    """A call of a torch loss without its closing parenthesis, or else the value of each element."""
    options: Mapping[str, str] = {}
    """The code for each option whose value is not Keras's default."""
    has_class_targets: bool = False

    @property
    def is_torch_loss(self) -> bool:
        return self.code.count("(") > self.code.count(")")


_SMOOTHING = {"label_smoothing": ", label_smoothing={}"}
_CLIPPED = "{p}.clamp(1e-7, 1 - 1e-7)"

LOGIT_LOSSES = {
    "binarycrossentropy": Formula("F.binary_cross_entropy_with_logits({p}, {y}"),
    "categoricalcrossentropy": Formula("F.cross_entropy({p}, {y}{label_smoothing}", _SMOOTHING),
    "sparsecategoricalcrossentropy": Formula("F.cross_entropy({p}, {y}", has_class_targets=True),
}
"""The losses that Keras computes from the input of a final softmax or sigmoid."""

LOSSES = {
    "meansquarederror": Formula("F.mse_loss({p}, {y}"),
    "meanabsoluteerror": Formula("F.l1_loss({p}, {y}"),
    "huber": Formula("F.huber_loss({p}, {y}{delta}", {"delta": ", delta={}"}),
    "meanabsolutepercentageerror": Formula("100 * ({p} - {y}).abs() / {y}.abs().clamp(min=1e-7)"),
    "meansquaredlogarithmicerror": Formula(
        "F.mse_loss({p}.clamp(min=1e-7).log1p(), {y}.clamp(min=1e-7).log1p()"
    ),
    "logcosh": Formula("{p} - {y} + F.softplus(2 * ({y} - {p})) - math.log(2)"),
    "poisson": Formula("{p} - {y} * ({p} + 1e-7).log()"),
    "cosinesimilarity": Formula("-F.cosine_similarity({p}, {y}, dim=-1)"),
    "hinge": Formula("F.relu(1 - to_signs({y}) * {p})"),
    "squaredhinge": Formula("F.relu(1 - to_signs({y}) * {p}).square()"),
    "kldivergence": Formula(
        "({y}.clamp(1e-7, 1) * ({y}.clamp(1e-7, 1) / {p}.clamp(1e-7, 1)).log()).sum(-1)"
    ),
    "binarycrossentropy": Formula(f"F.binary_cross_entropy({_CLIPPED}, {{y}}"),
    "categoricalcrossentropy": Formula(
        "-({y} * ({p} / {p}.sum(-1, keepdim=True)).clamp(1e-7, 1 - 1e-7).log()).sum(-1)"
    ),
    "sparsecategoricalcrossentropy": Formula(
        f"F.cross_entropy({_CLIPPED}.log(), {{y}}", has_class_targets=True
    ),
}

MEAN_METRICS = {
    "binaryaccuracy": Formula("({p} > {threshold}) == {y}", {"threshold": "{}"}),
    "categoricalaccuracy": Formula("{p}.argmax(-1) == {y}.argmax(-1)"),
    "sparsecategoricalaccuracy": Formula("{p}.argmax(-1) == {y}"),
    "topkcategoricalaccuracy": Formula("is_in_top_k({p}, {y}.argmax(-1), {k})", {"k": "{}"}),
    "sparsetopkcategoricalaccuracy": Formula("is_in_top_k({p}, {y}, {k})", {"k": "{}"}),
    "accuracy": Formula("{p} == {y}"),
    "cosinesimilarity": Formula("F.cosine_similarity({p}, {y}, dim=-1)"),
    "logcosherror": LOSSES["logcosh"],
}
"""The metrics that are means over the samples, apart from those that are also losses."""

STATEFUL_METRICS = {
    "auc": ("AUC", ("num_thresholds", "curve")),
    "precision": ("Precision", ("thresholds", "top_k", "class_id")),
    "recall": ("Recall", ("thresholds", "top_k", "class_id")),
    "truepositives": ("TruePositives", ("thresholds",)),
    "falsepositives": ("FalsePositives", ("thresholds",)),
    "truenegatives": ("TrueNegatives", ("thresholds",)),
    "falsenegatives": ("FalseNegatives", ("thresholds",)),
    "rootmeansquarederror": ("RootMeanSquaredError", ()),
    "r2score": ("R2Score", ()),
    "f1score": ("F1Score", ("average", "threshold")),
}
"""The `torch_side` class of each other metric, and the options that it takes."""

DEFAULT_OPTIONS: dict[str, tuple[object, ...]] = {
    "reduction": ("sum_over_batch_size", "auto", "mean"),
    "from_logits": (False,),
    "label_smoothing": (0,),
    "axis": (-1,),
    "delta": (1,),
    "threshold": (0.5,),
    "k": (5,),
    "num_thresholds": (200,),
    "curve": ("ROC",),
    "summation_method": ("interpolation",),
    "multi_label": (False,),
    "from_sorted_ids": (False,),
    "class_aggregation": ("uniform_average",),
    "num_regressors": (0,),
}
"""The values of each option that need no code, beside `None`."""
