"""An exported graph, seen as the weights that the hidden state passes on its way to the logits."""

from dataclasses import dataclass, field
from graphlib import TopologicalSorter

from ovserve.graphs.ir import Node

# These move or retype values without changing them.
_LAYOUT = {"Broadcast", "Concat", "Convert", "Gather", "Reshape", "Slice", "Split", "Squeeze", "StridedSlice"}
_LAYOUT |= {"Tile", "Transpose", "Unsqueeze", "VariadicSplit"}
_MIXERS = {"ScaledDotProductAttention", "Loop"}


class UnknownPatternError(Exception):
    """The message says what was found."""


@dataclass
class Trace:
    """What lies upstream of a node, as far as the nearest products with weights."""

    products: list[Node] = field(default_factory=list)
    mixers: list[Node] = field(default_factory=list)
    factors: list[Node] = field(default_factory=list)  # learned vectors that multiply
    terms: list[Node] = field(default_factory=list)  # and that are added
    convolutions: list[Node] = field(default_factory=list)
    ops: set[str] = field(default_factory=set)


class ExportedGraph:
    def __init__(self, nodes: list[Node]) -> None:
        order = list(TopologicalSorter({node: node.inputs for node in nodes}).static_order())
        self._sizes: dict[Node, int] = {}  # for each constant expression, its largest float or compressed constant
        self.absorbed: set[Node] = set()  # multiplications already accounted for, which traces pass over
        self.lookups: list[Node] = []
        self._depths: dict[Node, int] = {}  # for each node that the hidden state flows through
        for node in order:
            if node.op == "Const":
                self._sizes[node] = 0 if node.outline.element in ("i32", "i64", "boolean") else node.outline.size
            elif node.inputs and node.op != "ReadValue" and all(source in self._sizes for source in node.inputs):
                self._sizes[node] = max(self._sizes[source] for source in node.inputs)
            elif node.op == "Gather" and self._sizes.get(node.inputs[0], 0) > 1:
                self.lookups.append(node)
                self._depths[node] = 0
            elif node.op == "Parameter" and node.attributes["element_type"].startswith(("f", "bf")):
                self._depths[node] = 0
            elif node.op != "ShapeOf" and (flowing := self.flowing(node)):
                self._depths[node] = 1 + max(self._depths[source] for source in flowing)
        self.results = [node for node in order if node.op == "Result" and node in self._depths]

    def flowing(self, node: Node) -> list[Node]:
        """The inputs that carry the hidden state, the earliest first."""
        return sorted({source for source in node.inputs if source in self._depths}, key=self._depths.__getitem__)

    def learned(self, node: Node) -> list[Node]:
        return [source for source in node.inputs if self._sizes.get(source, 0) > 1]

    def skip_layout(self, node: Node) -> Node:
        while (node.op in _LAYOUT or node in self.absorbed) and len(flowing := self.flowing(node)) == 1:
            node = flowing[0]
        return node

    def users(self, node: Node) -> list[Node]:
        """What is first computed from a node's output."""
        return [found for user in node.users for found in (self.users(user) if user.op in _LAYOUT else [user])]

    def next_ops(self, node: Node) -> set[str]:
        return {user.op for user in self.users(node)}

    def trace(self, start: Node, allowed: set[str], stop: Node | None = None) -> Trace:
        """Anything but the `allowed` operations on the way is an unknown pattern."""
        found, seen, pending = Trace(), {start}, [start]
        while pending:
            node = pending.pop()
            if node is stop:
                continue
            if node.op == "MatMul" and self.learned(node):
                found.products.append(node)
            elif node.op in _MIXERS:
                found.mixers.append(node)
            else:
                if node.op not in allowed | _LAYOUT and node not in self.absorbed:
                    raise UnknownPatternError(f"an unexpected {node.op}")
                found.ops.add(node.op)
                if node not in self.absorbed and (learned := self.learned(node)):
                    lists = {"Multiply": found.factors, "Add": found.terms, "GroupConvolution": found.convolutions}
                    if node.op not in lists:
                        raise UnknownPatternError(f"a weight in a {node.op}")
                    lists[node.op] += learned
                pending += [source for source in self.flowing(node) if source not in seen]
                seen.update(pending)
        return found
