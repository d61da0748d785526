"""The table of mutation operators, and the seeded sequences of mutants that they produce."""

from contextlib import suppress
from random import Random

from tests.mutation import keras_faults, line_edits, observers, refactorings, torch_faults
from tests.mutation.catalog import PAIRS, Mutant
from tests.mutation.editor import Editor, NotApplicableError

MAX_ATTEMPTS = 1000
"""The number of consecutive duplicate or inapplicable draws that ends a sequence."""

_LINE_EDITS = {
    line_edits.change_constant: 3,
    line_edits.change_operator: 2,
    line_edits.change_variable: 1,
    line_edits.drop_argument: 2,
    line_edits.drop_operation: 1,
    line_edits.drop_statement: 2,
}
_HARMLESS_EDITS = {
    observers.add_logging: 2,
    observers.add_conditional_logging: 4,
    observers.add_assertion: 3,
    observers.add_progress: 2,
    observers.add_metric: 2,
    refactorings.rename_variables: 1,
    refactorings.extract_function: 2,
    refactorings.extract_constant: 1,
    refactorings.wrap_in_main: 1,
}
OPERATOR_WEIGHTS = {
    ("harmful", "torch"): {
        **{operator: 2 * weight for operator, weight in _LINE_EDITS.items()},
        line_edits.swap_statements: 1,
        torch_faults.guard_statement: 3,
        torch_faults.extend_condition: 3,
        torch_faults.skip_batch: 3,
        torch_faults.add_stop_condition: 3,
        torch_faults.change_stopper_state: 4,
        torch_faults.change_optimizer: 3,
        torch_faults.change_loss: 3,
        torch_faults.change_gradients: 2,
        torch_faults.clamp_tensor: 1,
        torch_faults.change_weights: 2,
        torch_faults.change_batch: 2,
        torch_faults.freeze_layers: 2,
    },
    ("harmful", "keras"): {
        **_LINE_EDITS,
        keras_faults.vary_fit_argument: 7,
        keras_faults.vary_stopper_argument: 4,
        keras_faults.split_validation_data: 1,
        keras_faults.add_callback: 4,
        keras_faults.add_conditional_hook: 7,
    },
    ("harmless", "torch"): {
        **_HARMLESS_EDITS,
        observers.add_periodic_checkpoint: 2,
        refactorings.invert_condition: 1,
        refactorings.extract_condition: 1,
        refactorings.use_while_loop: 1,
        refactorings.use_stop_flag: 1,
        refactorings.extract_stopper_class: 1,
    },
    ("harmless", "keras"): {
        **_HARMLESS_EDITS,
        observers.add_logging_callback: 4,
        observers.add_compiled_metric: 2,
        observers.change_verbosity: 1,
    },
}
"""For each group and mutated side, the relative frequency of each operator."""


def generate_mutants(seed, group, side):
    """Yield distinct mutants of the scripts of `side`, made by the operators of `group`."""
    random = Random(f"{seed} {group} {side}")
    operators, weights = zip(*OPERATOR_WEIGHTS[group, side].items(), strict=True)
    sources = {pair.read_source(side) for pair in PAIRS}
    attempt_count = 0
    while (attempt_count := attempt_count + 1) <= MAX_ATTEMPTS:
        editor = Editor(random.choice(PAIRS), side, random)
        [operator] = random.choices(operators, weights)
        with suppress(NotApplicableError):
            operator(editor)
            if (source := editor.render_source()) not in sources:
                sources.add(source)
                attempt_count = 0
                yield Mutant(editor.pair, side, operator.__name__, source)
    raise RuntimeError(f"No new {group} mutant of side {side!r} in {MAX_ATTEMPTS} attempts.")
