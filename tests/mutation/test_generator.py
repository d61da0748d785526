from itertools import islice

import pytest

from tests.mutation.catalog import PAIRS
from tests.mutation.generator import OPERATOR_WEIGHTS, generate_mutants


def list_mutants(seed, group, side, count):
    return list(islice(generate_mutants(seed, group, side), count))


@pytest.mark.parametrize(("group", "side"), OPERATOR_WEIGHTS)
def test_mutants_depend_only_on_the_seed(group, side):
    mutants = list_mutants(0, group, side, 5)
    assert mutants == list_mutants(0, group, side, 5)
    assert mutants != list_mutants(1, group, side, 5)


@pytest.mark.parametrize(("group", "side"), OPERATOR_WEIGHTS)
def test_mutants_are_distinct_compile_and_keep_their_seeds(group, side):
    mutants = list_mutants(0, group, side, 60)
    originals = {pair.read_source(side) for pair in PAIRS}
    assert len({mutant.source for mutant in mutants} - originals) == len(mutants)
    for mutant in mutants:
        compile(mutant.source, mutant.operator, "exec")
        if group == "harmful":
            lines = mutant.pair.read_source(side).splitlines()
            [seed_line] = [line for line in lines if "seed(" in line]
            assert seed_line in mutant.source.splitlines()
