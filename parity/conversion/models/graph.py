"""Split statements over symbolic tensors into the `__init__` and the `forward` of a module."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import libcst as cst

from parity.conversion import syntax
from parity.conversion.calls import KerasCall, find_construction, open_call
from parity.conversion.models import layers
from parity.conversion.models.blocks import BlockClass, TensorWalker, convert_block_call
from parity.conversion.models.lines import Code, Suite, has_content
from parity.conversion.names import choose_name, iterate_variables, to_identifier
from parity.conversion.rewriter import Rewriter
from parity.conversion.syntax import get_text
from parity.core.errors import UnconvertibleError
from parity.equivalents.converters import create_attention_step, merging
from parity.equivalents.converters.interface import Chain, Operand, Step, Tensor
from parity.equivalents.converters.reshaping import match_live_shape
from parity.equivalents.sizes import list_variables, parenthesize

_FORWARD_GLOBALS = {"F", "torch", "get_last_state", "operand"}
_MODULE_ATTRIBUTES = (
    "training", "train", "eval", "forward", "type", "to", "float", "double", "half", "cpu", "cuda",
    "apply", "modules", "children", "parameters", "buffers", "compile", "optimizer", "history",
)  # fmt: skip
_ATTRIBUTE_NAMES = {"Linear": "dense", "BatchNormalization": "norm", "LayerNorm": "norm"}
_WRAPPERS = re.compile(
    r"(?:(?:regularize|set_trainable|freeze_second_bias|initialize_\w+)\()*(?:\w+\.)?([^\W\d]+)"
)


@dataclass
class SharedState:
    """What the classes for the models of one file have in common."""

    blocks: dict[cst.FunctionDef, BlockClass] = field(default_factory=dict)
    modules: dict[tuple[cst.CSTNode, int], tuple[str, str]] = field(default_factory=dict)
    """For each weighted step of a layer: the variable of its model, and its attribute there."""


class GraphWalker(TensorWalker):
    def __init__(self, rewriter: Rewriter, shared: SharedState) -> None:
        super().__init__(rewriter)
        self.logit_nodes: list[cst.BaseExpression] = []
        self.modules: dict[tuple[cst.CSTNode, int], str] = {}
        """The attribute of each weighted step of a layer, outside of loops."""
        self.shared = shared
        self._owners = ["self"]
        self._counts: Counter[str] = Counter()
        self.blocks = shared.blocks

    def create_walker(self) -> "GraphWalker":
        return GraphWalker(self.rewriter, self.shared)

    def builds_model(self, node: cst.CSTNode) -> bool:
        operands = (item for item in syntax.walk(node) if isinstance(item, cst.Name | cst.Call))
        return any(self.source.has_kind(item, "tensor") for item in operands)

    def convert_line(self, line: cst.SimpleStatementLine, code: Code) -> None:
        small = syntax.get_only_statement(line)
        if isinstance(small, cst.AugAssign) and isinstance(small.operator, cst.AddAssign):
            operands = self._convert_operands([small.target, small.value], code)
            target, tensor = get_text(small.target), merging.broadcast_operands(operands)
            result = Operand(" + ".join(operand.code for operand in operands), tensor)
        elif isinstance(small, cst.Assign) and self.source.has_kind(small.value, "tensor"):
            names = [
                item.target.value for item in small.targets if isinstance(item.target, cst.Name)
            ]
            if len(names) < len(small.targets):
                raise UnconvertibleError("it assigns a tensor to something else than a variable")
            if self._define_input(names[-1], small.value):
                self.tensors |= dict.fromkeys(names, self.tensors[names[-1]])
                code.forward += [f"{name} = {names[-1]}" for name in names[:-1]]
                return
            target, result = " = ".join(names), self.convert_tensor(small.value, code)
        else:
            raise UnconvertibleError("it uses symbolic tensors outside of a plain assignment")
        if target != result.code:
            code.forward.append(f"{target} = {result.code}")
        self.tensors |= dict.fromkeys(target.split(" = "), result.tensor)

    def move_channels(self, variable: str, first: bool, code: Code) -> None:
        moved = self.move_operand(Operand(variable, self.tensors[variable]), first)
        self.tensors[variable] = moved.tensor
        if moved.code != variable:
            code.forward.append(f"{variable} = {moved.code}")

    def move_operand(self, operand: Operand, first: bool) -> Operand:
        chain = Chain(operand.tensor)
        chain.move_channels(first)
        return self._apply_chain(chain, operand.code, None, Code())

    def join_branches(self, headers: Sequence[str], branches: Sequence[Code], code: Code) -> None:
        forward_headers = list(headers)
        if not any(branch.forward for branch in branches):
            super().join_branches(headers, branches, code)
            return
        headers = list(headers)
        for index, header in enumerate(headers[:-1]):
            keyword, _, condition = header[:-1].partition(" ")
            name = to_identifier(condition) if condition.isidentifier() else "has_branch"
            flag = self.create_attribute(name, is_numbered=not condition.isidentifier())
            is_reached = "".join(f"not {h[:-1].partition(' ')[2]} and " for h in headers[:index])
            code.init.append(
                f"{flag} = bool({is_reached}{parenthesize(condition) if index else condition})"
            )
            headers[index] = forward_headers[index] = f"{keyword} {flag}:"
        if any(has_content(branch.init) for branch in branches):
            super().join_branches(headers, branches, code)
        code.forward += [
            Suite(h, b.forward) for h, b in zip(forward_headers, branches, strict=True)
        ]

    def convert_loop_body(self, loop: cst.For | cst.While, body: Code) -> None:
        self._owners.append(
            choose_name("block", {*self.rewriter.list_taken_names(), *self._owners})
        )
        super().convert_loop_body(loop, body)
        self._loop_owner = self._owners.pop()

    def join_loop(self, header: str, body: Code, code: Code) -> None:
        block, blocks = self._loop_owner, self.create_attribute("blocks", is_numbered=False)
        lines = [f"{block} = nn.Module()", *body.init, f"{blocks}.append({block})"]
        code.init += [f"{blocks} = nn.ModuleList()", Suite(header, lines)]
        code.forward.append(Suite(f"for {block} in {blocks}:", body.forward))

    def save_state(self) -> object:
        return super().save_state(), self._counts.copy()

    def restore_state(self, state: object) -> None:
        assert isinstance(state, tuple)
        super().restore_state(state[0])
        self._counts = state[1]

    def convert_tensor(self, node: cst.BaseExpression, code: Code) -> Operand:
        """Return the `forward` expression for `node`, and add its modules to `code`."""
        if isinstance(node, cst.Name | cst.Attribute):
            if get_text(node) not in self.tensors:
                raise UnconvertibleError(f"the tensor {get_text(node)} comes from elsewhere")
            return Operand(get_text(node), self.tensors[get_text(node)])
        if not isinstance(node, cst.Call):
            return self._convert_operation(node, code)
        api = self.source.get_api(node.func) or ""
        if self.source.has_kind(node.func, "layer", "model"):
            return self._convert_application(node, code)
        if api.startswith("layers."):
            with open_call(self.rewriter, node) as call:
                call.name = call.name.capitalize()
                return self._merge_operands(call, call.get_node("inputs"), code)
        if self.source.has_kind(node.func, "user"):
            return convert_block_call(self, node, code)
        return self._convert_operation(node, code)

    def _define_input(self, name: str, node: cst.BaseExpression) -> bool:
        if not isinstance(node, cst.Call) or self.source.get_api(node.func) != "keras.Input":
            return False
        with open_call(self.rewriter, node) as call:
            call.ignore("dtype", "batch_size")
            shape = layers.read_input_shape(call)
        if shape is None:
            raise UnconvertibleError("the Input has no shape")
        self.tensors[name] = Tensor(shape)
        return True

    def _convert_application(self, node: cst.Call, code: Code) -> Operand:
        """Convert the call of a layer or a model on tensors."""
        is_model = self.source.has_kind(node.func, "model")
        construction = None if is_model else find_construction(self.rewriter, node.func)
        name = ((construction and self.source.get_api(construction.func)) or "").rpartition(".")[2]
        if construction and name == "MultiHeadAttention":
            return self._convert_attention(node, construction, code)
        with open_call(self.rewriter, node, {"inputs": None}) as application:
            inputs = application.get_node("inputs")
        assert inputs
        if construction and name in merging.CONVERTERS:
            with open_call(self.rewriter, construction) as call:
                return self._merge_operands(call, inputs, code)
        if not self.source.has_kind(inputs, "tensor"):
            raise UnconvertibleError(f"{name or 'a model'} with several inputs has no converter")
        operand = self.convert_tensor(inputs, code)
        masks = {tensor.mask or "" for tensor in self.tensors.values()}
        chain = Chain(operand.tensor, choose_name("mask", self.rewriter.list_taken_names() | masks))
        layers.convert_layer(self.rewriter, node.func, chain)
        if node in self.logit_nodes and construction not in self.rewriter.unconverted:
            activation = chain.steps[-1].activation if chain.steps else ""
            if activation or self.source.has_run(node):
                layers.remove_final_activation(chain)
                code.forward.append(layers.LOGITS_COMMENT.format(activation))
        return self._apply_chain(chain, operand.code, construction, code)

    def _apply_chain(
        self, chain: Chain, operand: str, layer: cst.Call | None, code: Code
    ) -> Operand:
        for index, step in enumerate(chain.steps):
            mask = {step.reads_mask} if step.reads_mask else set()
            if step.defines_mask and step.inline:
                code.forward.append(f"{chain.mask_name} = {step.inline(parenthesize(operand))}")
            elif step.inline and list_variables(step.inline("operand")) <= _FORWARD_GLOBALS | mask:
                is_argument = "(operand" in step.inline("operand")[1:]
                operand = step.inline(operand if is_argument else parenthesize(operand))
            else:
                weighted_count = sum(earlier.has_weights for earlier in chain.steps[:index])
                module = self._add_module(step, layer, weighted_count, code)
                operand = f"{module}({operand}{f', mask={step.reads_mask}' if mask else ''})"
        return Operand(operand, chain.tensor)

    def _add_module(self, step: Step, layer: cst.Call | None, index: int, code: Code) -> str:
        """Return the attribute that holds the module of `step`. A layer's weights exist once."""
        key = (layer, index) if layer and step.has_weights else None
        if key in self.modules:
            return self.modules[key]
        match = _WRAPPERS.match(step.module)
        kind = match[1] if match else "layer"
        name = _ATTRIBUTE_NAMES.get(kind) or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower()
        given_name = self._get_given_name(layer) if step.has_weights and not index else None
        is_variable = step.module.isidentifier()
        attribute = self.create_attribute(
            given_name or to_identifier(name), not (given_name or is_variable)
        )
        if key in self.shared.modules:
            model, other = self.shared.modules[key]
            self.rewriter.plan.keeps_initial_weights = True
            code.init.append(f"{attribute} = {model}{other.removeprefix('self')}")
        else:
            code.init.append(f"{attribute} = {layers.format_module(self.rewriter, step)}")
        if key and len(self._owners) == 1:
            self.modules[key] = attribute
        elif key and layer and not isinstance(self.source.parents[layer], cst.Call):
            raise UnconvertibleError("a layer that a variable holds is first used in a loop")
        return attribute

    def _get_given_name(self, layer: cst.Call | None) -> str | None:
        """Return the layer's `name` or its variable, if that is a plain identifier."""
        assignment = layer and syntax.split_assignment(self.source.get_statement(layer))
        name = to_identifier(assignment[0]) if assignment and assignment[1] is layer else None
        for argument in layer.args if layer else ():
            if argument.keyword and argument.keyword.value == "name":
                name = syntax.evaluate_literal(argument.value)
        return name if isinstance(name, str) and re.fullmatch("[a-z][a-z0-9_]*", name) else None

    def create_attribute(self, name: str, is_numbered: bool = True) -> str:
        name = choose_name(name, _MODULE_ATTRIBUTES)
        self._counts[name] += 1
        if is_numbered or self._counts[name] > 1:
            numbered = f"{name}{'_' * name[-1].isdigit()}{self._counts[name]}"
            return self.create_attribute(numbered, is_numbered=False)
        return f"{self._owners[-1]}.{name}"

    def _convert_operands(
        self, nodes: Sequence[cst.BaseExpression], code: Code, keeps_layout: bool = True
    ) -> list[Operand]:
        """Convert `nodes` to operands that have one layout."""
        operands = [self.convert_tensor(node, code) for node in nodes]
        tensors = [operand.tensor for operand in operands]
        has_one_rank = len({len(tensor.shape) for tensor in tensors}) == 1
        first = (
            keeps_layout and has_one_rank and any(tensor.is_channels_first for tensor in tensors)
        )
        return [self.move_operand(operand, first) for operand in operands]

    def _merge_operands(
        self, call: KerasCall, inputs: cst.BaseExpression | None, code: Code
    ) -> Operand:
        nodes = syntax.get_items(inputs)
        if nodes is None or call.name not in merging.CONVERTERS:
            raise UnconvertibleError(
                f"{call.name} has a converter only for tensors in a literal list"
            )
        operands = self._convert_operands(nodes, code, call.name not in merging.KERAS_LAYOUT_ONLY)
        return merging.CONVERTERS[call.name](call, operands)

    def _convert_attention(self, node: cst.Call, construction: cst.Call, code: Code) -> Operand:
        defaults = {"query": None, "value": None, "key": None, "use_causal_mask": False}
        with open_call(self.rewriter, node, defaults) as application:
            nodes = list(filter(None, map(application.get_node, ("query", "value", "key"))))
            causal = ", is_causal=True" if application.get_value("use_causal_mask") else ""
        operands = self._convert_operands(nodes, code, keeps_layout=False)
        query, value, key = (operand.tensor for operand in [*operands, operands[1]][:3])
        if any(tensor.mask or len(tensor.shape) != 2 for tensor in (query, value, key)):
            raise UnconvertibleError(
                "MultiHeadAttention has a converter only for unmasked sequences"
            )
        with open_call(self.rewriter, construction) as call:
            step = create_attention_step(call, query.features, value.features, key.features)
        self.rewriter.plan.keeps_initial_weights |= call.is_keras_2
        module = self._add_module(step, construction, 0, code)
        return Operand(f"{module}({', '.join(item.code for item in operands)}{causal})", query)

    def _convert_operation(self, node: cst.BaseExpression, code: Code) -> Operand:
        """Convert an operator, an index or a function of `keras.ops` or TensorFlow."""
        nodes = list(self._find_operands(node))
        live = self.source.get_value(node)
        if not nodes or live.data is None:
            raise UnconvertibleError("the operation did not run, so its output shape is unknown")
        inside = {item for operand in nodes for item in syntax.walk(operand)}
        variables = [name for name in iterate_variables(node) if name not in inside]
        has_array = any(
            self.source.has_kind(item, "array", "eager") or isinstance(item, cst.List)
            for item in syntax.walk(node)
            if item not in inside
        )
        is_elementwise = isinstance(node, cst.BinaryOperation | cst.UnaryOperation)
        is_product = isinstance(getattr(node, "operator", None), cst.MatrixMultiply)
        keeps_layout = is_elementwise and not (has_array or is_product)
        operands = self._convert_operands(nodes, code, keeps_layout)
        edits: dict[cst.CSTNode, str] = {
            item: parenthesize(operand.code) for item, operand in zip(nodes, operands, strict=True)
        }
        for name in variables:
            is_keyword = name.value in ("True", "False", "None")
            if self.source.has_kind(name, "constant", "array", "other") and not is_keyword:
                edits[name] = self._store_variable(name, code)
        self.rewriter.edits |= edits
        expression = self.rewriter.get_code(node)
        first = max(operands, key=lambda operand: len(operand.tensor.shape))
        live_input = self.source.get_value(nodes[operands.index(first)]).data or ()
        shape = tuple(match_live_shape(first.tensor.shape, live_input, live.data))
        return Operand(expression, Tensor(shape, first.tensor.is_channels_first))

    def _store_variable(self, name: cst.Name, code: Code) -> str:
        """Return the attribute that keeps the value of the variable `name` for `forward`."""
        attribute = self.create_attribute(to_identifier(name.value).lower(), is_numbered=False)
        if self.source.has_kind(name, "array"):
            owner, _, key = attribute.partition(".")
            tensor = f"torch.as_tensor({name.value}, dtype=torch.float32)"
            code.init.append(f'{owner}.register_buffer("{key}", {tensor}, persistent=False)')
        else:
            code.init.append(f"{attribute} = {name.value}")
        return attribute

    def _find_operands(self, node: cst.CSTNode) -> Iterator[cst.BaseExpression]:
        """Yield the outermost tensor expressions within `node`."""
        for child in node.children:
            if isinstance(child, cst.BaseExpression) and self.source.has_kind(child, "tensor"):
                yield child
            else:
                yield from self._find_operands(child)
