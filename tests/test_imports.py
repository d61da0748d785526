import graphlib

import grimp

PACKAGES = ("parity", "keras_side", "torch_side")


def test_source_has_no_import_cycle_even_under_type_checking():
    graph = grimp.build_graph(*PACKAGES, exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # `static_order` raises a `CycleError` that names the modules.
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules
