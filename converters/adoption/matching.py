"""Names the weights of an export that has pre-norm blocks, by walking its residual stream back from the logits."""

from dataclasses import dataclass

from ovserve.converters.adoption.graph import ExportedGraph, UnknownPatternError
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.ir import Node
from ovserve.graphs.specs import Attention, Experts

_ARITHMETIC = {"Add", "Multiply"}
_NORM = _ARITHMETIC | {"Power", "ReduceMean", "ReduceSum", "Sqrt", "Divide"}
_ROUTING = _ARITHMETIC | {"Softmax", "SoftMax", "TopK", "ReduceSum", "Divide", "ScatterElementsUpdate", "Sigmoid"}


@dataclass(frozen=True)
class Product:
    weight: Node
    input_scales: Node | None = None


def _exactly(count: int, nodes: list[Node], what: str) -> list[Node]:
    if len(nodes) != count:
        raise UnknownPatternError(f"{len(nodes)} {what} instead of {count}")
    return nodes


def _one(nodes: list[Node], what: str) -> Node:
    return _exactly(1, nodes, what)[0]


class Matcher:
    """`products` and `vectors` hold constant expressions under our names."""

    def __init__(self, graph: ExportedGraph, model: Architecture) -> None:
        self._graph, self._model = graph, model
        self.products: dict[str, Product] = {}
        self.vectors: dict[str, Node] = {}

        # A model with a draft head also gives out its hidden state.
        ends = [graph.skip_layout(result.inputs[0]) for result in graph.results]
        head_input = self._product("head", _one([end for end in ends if end.op == "MatMul"], "heads"))
        stream = self._norm("norm", [head_input])
        for index, spec in reversed(list(enumerate(model.layers))):
            layer = f"layers.{index}"
            if spec.experts:
                inputs = self._experts(f"{layer}.mlp", self._branch(stream), spec.experts)
            else:
                inputs = self._mlp(f"{layer}.mlp", self._branch(stream))
            stream = self._norm(f"{layer}.post_attention_layernorm", inputs, stream)
            if spec.attention:
                inputs = self._attention(f"{layer}.self_attn", self._branch(stream), spec.attention)
            else:
                inputs = self._delta_net(f"{layer}.linear_attn", self._branch(stream))
            stream = self._norm(f"{layer}.input_layernorm", inputs, stream)
        if graph.flowing(stream):
            raise UnknownPatternError(f"a {stream.op} before the first layer")

    def _branch(self, stream: Node) -> Node:
        if stream.op != "Add":
            raise UnknownPatternError(f"a {stream.op} in the residual stream")
        return _exactly(2, self._graph.flowing(stream), "inputs to a residual sum")[1]

    def _norm(self, name: str, inputs: list[Node], after: Node | None = None) -> Node:
        """Record the norm that all of `inputs` come from, and give the residual stream before it."""
        graph, norms = self._graph, set()
        for node in inputs:
            # DeltaNet's input is multiplied by the padding mask.
            while (node := graph.skip_layout(node)).op == "Multiply" and not graph.learned(node):
                node = _one(graph.flowing(node), "masked inputs")
            norms.add(node)
        norm = _one(list(norms), f"norms for {name}")
        if not self._is_gain(norm):
            raise UnknownPatternError(f"a {norm.op} in place of {name}")
        stream = graph.flowing(graph.skip_layout(graph.flowing(norm)[0]))[0]
        self.vectors[name] = _one(graph.trace(norm, _NORM, stop=stream).factors, f"gains in {name}")
        stream = graph.skip_layout(stream)
        if after and graph.skip_layout(graph.flowing(after)[0]) is not stream:
            raise UnknownPatternError(f"{name} apart from the residual stream")
        return stream

    def _is_gain(self, node: Node) -> bool:
        graph = self._graph
        if node.op != "Multiply" or not graph.learned(node):
            return False
        scaling = graph.flowing(graph.skip_layout(graph.flowing(node)[0]))
        return len(scaling) == 2 and scaling[1].op in ("Divide", "Power", "Sqrt")

    def _product(self, name: str, product: Node, biases: list[Node] | None = None) -> Node:
        """Record a product with a weight, and give its input."""
        graph, (x, weight), scales = self._graph, product.inputs, None
        if product.attributes.get("transpose_b") != "true" or product.attributes.get("transpose_a") == "true":
            raise UnknownPatternError(f"a transposed weight for {name}")
        # AWQ may leave its scales as a multiplication of the input, or of one of the input's two factors.
        for node in (x, *graph.flowing(x)) if x.op == "Multiply" and not self._is_gain(x) else ():
            if scales is None and node.op == "Multiply" and graph.learned(node) and not self._is_gain(node):
                scales = graph.learned(node)[0]
                graph.absorbed.add(node)
        self.products[name] = Product(weight, scales)
        biased = name.rpartition(".")[2] in self._model.biased
        for bias in _exactly(biased, biases or [], f"biases for {name}"):
            self.vectors[f"{name}.bias"] = bias
        return x

    def _output(self, name: str, branch: Node) -> Node:
        found = self._graph.trace(branch, {"Add"})
        return self._product(name, _one(found.products, f"weights for {name}"), found.terms)

    def _mlp(self, name: str, branch: Node) -> list[Node]:
        return self._swiglu(name, self._output(f"{name}.down_proj", branch))

    def _swiglu(self, name: str, values: Node) -> list[Node]:
        graph, product = self._graph, self._graph.skip_layout(values)
        sides = _exactly(2, graph.flowing(product) if product.op == "Multiply" else [], f"factors in {name}")
        activation = _one([side for side in sides if graph.skip_layout(side).op == "Swish"], f"SiLUs in {name}")
        sides.remove(activation)
        gates = graph.skip_layout(activation).inputs[0]
        return [self._output(f"{name}.gate_proj", gates), self._output(f"{name}.up_proj", sides[0])]

    def _experts(self, name: str, branch: Node, spec: Experts) -> list[Node]:
        graph = self._graph
        found = graph.trace(branch, _ROUTING)
        _exactly(0, found.factors + found.terms, f"vectors in {name}")
        products = _exactly(4 if spec.shared_width else 2, found.products, f"last products in {name}")

        def take(what: str, *ops: str) -> Node:
            products.remove(node := _one([node for node in products if graph.next_ops(node) & set(ops)], what))
            return node

        inputs = [self._product(f"{name}.gate", take("routers", "Softmax", "SoftMax"))]
        if spec.shared_width:
            inputs.append(self._product(f"{name}.shared_expert_gate", take("gates of the shared expert", "Sigmoid")))
        for node in products:
            routed = any(user.op == "Multiply" and "ReduceSum" in graph.next_ops(user) for user in graph.users(node))
            block = f"{name}.experts" if routed else f"{name}.shared_expert"
            inputs += self._swiglu(block, self._product(f"{block}.down_proj", node))
        return inputs

    def _attention(self, name: str, branch: Node, spec: Attention) -> list[Node]:
        graph = self._graph
        mixed = graph.trace(self._output(f"{name}.o_proj", branch), {"Multiply", "Sigmoid"} if spec.gated else set())
        _exactly(0, mixed.factors, f"vectors after {name}")
        inputs = []
        for letter, node in zip("qkv", _one(mixed.mixers, f"attentions in {name}").inputs, strict=False):
            found = graph.trace(node, _NORM | {"Negative"})
            product = _one(found.products, f"weights for {name}.{letter}_proj")
            inputs.append(self._product(f"{name}.{letter}_proj", product, found.terms))
            for gain in _exactly(spec.qk_norm and letter != "v", found.factors, f"gains for {name}.{letter}_norm"):
                self.vectors[f"{name}.{letter}_norm"] = gain
            if letter == "q" and mixed.products != [product] * spec.gated:
                raise UnknownPatternError(f"another gate for {name}")
        return inputs

    def _delta_net(self, name: str, branch: Node) -> list[Node]:
        graph = self._graph
        gated = graph.trace(self._output(f"{name}.out_proj", branch), _NORM | {"Swish"})
        self.vectors[f"{name}.norm"] = _one(gated.factors, f"gains in {name}")
        inputs = [self._product(f"{name}.in_proj_z", _one(gated.products, f"gates in {name}"), gated.terms)]
        for node in graph.flowing(_one(gated.mixers, f"recurrences in {name}")):
            found = graph.trace(node, _NORM | {"GroupConvolution", "Swish", "SoftPlus", "Sigmoid", "Exp"})
            product = _one(found.products, f"weights for an input of {name}")
            if "SoftPlus" in found.ops:
                self.vectors[f"{name}.decay_rate"] = _one(found.factors, f"decay rates in {name}")
                self.vectors[f"{name}.dt_bias"] = _one(found.terms, f"decay biases in {name}")
                inputs.append(self._product(f"{name}.in_proj_a", product))
                continue
            _exactly(0, found.factors, f"vectors before {name}")
            if "Sigmoid" not in found.ops:
                self.vectors[f"{name}.conv1d"] = _one(found.convolutions, f"convolutions in {name}")
            inputs.append(
                self._product(f"{name}.in_proj_{'b' if 'Sigmoid' in found.ops else 'qkv'}", product, found.terms)
            )
        return inputs
