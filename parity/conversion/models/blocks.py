"""Convert a function of symbolic tensors, such as a residual block, to a module class."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import libcst as cst

from parity.conversion import syntax
from parity.conversion.models.lines import Code, find_used_names, format_class
from parity.conversion.models.walker import Walker, get_axis_name
from parity.conversion.names import choose_name, to_class_name, to_identifier
from parity.conversion.syntax import get_text
from parity.core.errors import UnconvertibleError
from parity.equivalents.converters.interface import Operand, Tensor
from parity.equivalents.sizes import Size


class BlockClass(NamedTuple):
    name: str
    inputs: dict[str, Tensor]
    """The tensor parameters, with a variable for each size."""
    size_parameters: list[str]
    """The sizes of `inputs` that `__init__` takes before the function's other parameters."""
    output: Tensor
    stored_sizes: list[str]
    """The variables of `output`'s sizes that are attributes of the instance."""


class TensorWalker(Walker):
    """A walker of expressions over symbolic tensors. `blocks` is shared within a file."""

    blocks: dict[cst.FunctionDef, BlockClass]

    @abstractmethod
    def convert_tensor(self, node: cst.BaseExpression, code: Code) -> Operand:
        """Return the `forward` expression for `node`, and add its modules to `code`."""

    @abstractmethod
    def move_operand(self, operand: Operand, first: bool) -> Operand: ...

    @abstractmethod
    def create_attribute(self, name: str, is_numbered: bool = True) -> str: ...

    @abstractmethod
    def create_walker(self) -> "TensorWalker":
        """Return a walker for another class."""


def convert_block_call(walker: TensorWalker, node: cst.Call, code: Code) -> Operand:
    source, rewriter = walker.source, walker.rewriter
    name = get_text(node.func)
    function = next((f for f in source.find_all(cst.FunctionDef) if f.name.value == name), None)
    if function is None or any(argument.star for argument in node.args):
        raise UnconvertibleError(f"{name} is not a plain function of this file")
    parameters = {parameter.name.value: parameter.default for parameter in function.params.params}
    arguments = {
        source.mark(item.keyword.value) if item.keyword else list(parameters)[index]: item
        for index, item in enumerate(node.args)
    }
    operands = {
        key: walker.convert_tensor(arguments[key].value, code)
        for key in parameters
        if key in arguments and source.has_kind(arguments[key].value, "tensor")
    }
    if function not in walker.blocks:
        inputs = {key: operand.tensor for key, operand in operands.items()}
        walker.blocks[function] = _convert_function(walker.create_walker(), function, inputs)
    block = walker.blocks[function]
    if _list_ranks({key: item.tensor for key, item in operands.items()}) != _list_ranks(
        block.inputs
    ):
        raise UnconvertibleError(f"{name} gets tensors of several ranks")
    sizes: dict[str, Size] = {}
    for key, tensor in block.inputs.items():
        operands[key] = walker.move_operand(operands[key], tensor.is_channels_first)
        sizes |= zip(map(str, tensor.shape), operands[key].tensor.shape, strict=True)
    others = [
        rewriter.get_code(item).rstrip(", \n")
        for key, item in arguments.items()
        if key not in operands
    ]
    attribute = walker.create_attribute(to_identifier(name))
    given = [*(str(sizes[key]) for key in block.size_parameters), *others]
    code.init.append(f"{attribute} = {block.name}({', '.join(given)})")
    sizes |= {key: Size.parse(f"{attribute}.{key}") for key in block.stored_sizes}
    for key in set().union(*(size.variables for size in block.output.shape)) - sizes.keys():
        value = arguments[key].value if key in arguments else parameters[key]
        sizes[key] = Size.parse(rewriter.get_code(value or cst.Name("None")))
    shape = [Size.parse(str(size), sizes) if size.is_known else size for size in block.output.shape]
    expression = f"{attribute}({', '.join(operand.code for operand in operands.values())})"
    return Operand(expression, replace(block.output, shape=tuple(shape)))


def _convert_function(
    walker: TensorWalker, function: cst.FunctionDef, inputs: Mapping[str, Tensor]
) -> BlockClass:
    """Replace `function` with a module class, for tensors that have the ranks of `inputs`."""
    rewriter = walker.rewriter
    if any(tensor.mask for tensor in inputs.values()):
        raise UnconvertibleError(f"{function.name.value} gets a tensor that has a mask")
    generic_inputs = _create_generic_tensors(inputs, rewriter.list_taken_names())
    walker.tensors = dict(generic_inputs)
    *statements, last = syntax.get_body(function.body)
    docstring = syntax.get_bare_text(statements.pop(0)) if function.get_docstring() else ""
    result = syntax.get_only_statement(last)
    has_one_return = len(syntax.find_all(function, cst.Return)) == 1
    if not isinstance(result, cst.Return) or not result.value or not has_one_return:
        raise UnconvertibleError(f"{function.name.value} does not end with its only return")
    code, ending = Code(), Code()
    walker.convert_block(statements, code)
    with rewriter.collect_pending() as pending:
        output = walker.convert_tensor(result.value, ending)
    code.init += [*pending, *ending.init]
    code.forward += [*ending.forward, f"return {output.code}"]
    input_sizes = [str(size) for tensor in generic_inputs.values() for size in tensor.shape]
    others = [item for item in function.params.params if item.name.value not in inputs]
    assigned = set().union(*(syntax.list_bound_names(get_text(item)) for item in statements))
    known = {*input_sizes, *(item.name.value for item in others)} - assigned
    shape, stored = list(output.tensor.shape), []
    for index, size in enumerate(shape):
        if not size.is_arithmetic_over(known):
            stored.append(f"out_{get_axis_name(len(shape), index)}")
            code.init.append(f"self.{stored[-1]} = {size}")
            shape[index] = Size.parse(stored[-1])
    size_parameters = [name for name in input_sizes if name in find_used_names(code.init)]
    parameters = [*size_parameters, *(get_text(item).rstrip(", \n") for item in others)]
    name = rewriter.create_name(to_class_name(function.name.value))
    rewriter.edits[function] = format_class(name, parameters, list(inputs), code, docstring)
    output_tensor = replace(output.tensor, shape=tuple(shape))
    return BlockClass(name, generic_inputs, size_parameters, output_tensor, stored)


def _create_generic_tensors(inputs: Mapping[str, Tensor], taken: set[str]) -> dict[str, Tensor]:
    tensors = {}
    for key, tensor in inputs.items():
        rank, names = len(tensor.shape), []
        for index in range(-rank, 0):
            names.append(choose_name(f"in_{get_axis_name(rank, index)}", taken))
            taken.add(names[-1])
        tensors[key] = Tensor(tuple(map(Size.parse, names)), tensor.is_channels_first)
    return tensors


def _list_ranks(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {key: len(tensor.shape) for key, tensor in tensors.items()}
