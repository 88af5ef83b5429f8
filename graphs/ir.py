"""Reads the XML of OpenVINO IR, which says where each constant lies in the file of weights."""

from dataclasses import dataclass, field
from xml.etree import ElementTree

from ovserve.graphs.weights import Tensor


@dataclass(eq=False)
class Node:
    name: str
    op: str
    attributes: dict[str, str]
    inputs: list["Node"] = field(default_factory=list, repr=False)
    users: list["Node"] = field(default_factory=list, repr=False)

    @property
    def offset(self) -> int:
        return int(self.attributes["offset"])

    @property
    def outline(self) -> Tensor:
        """A constant's type and shape."""
        shape = tuple(int(size) for size in self.attributes["shape"].split(",") if size.strip())
        return Tensor(self.name, self.attributes["element_type"], shape)


def read_nodes(xml: bytes) -> list[Node]:
    """The nodes of the outermost graph. Anything that isn't IR is a `ValueError`."""
    try:
        root = ElementTree.fromstring(xml)
        nodes = {
            layer.attrib["id"]: Node(
                layer.attrib["name"], layer.attrib["type"], next((data.attrib for data in layer.findall("data")), {})
            )
            for layer in root.iterfind("layers/layer")
        }
        for edge in sorted(root.iterfind("edges/edge"), key=lambda edge: int(edge.attrib["to-port"])):
            source, target = nodes[edge.attrib["from-layer"]], nodes[edge.attrib["to-layer"]]
            target.inputs.append(source)
            source.users.append(target)
        if any(min(node.offset, *node.outline.shape, 0) < 0 for node in nodes.values() if node.op == "Const"):
            raise ValueError("a constant has a negative size or place")
    except (ElementTree.ParseError, KeyError) as error:
        raise ValueError(f"not OpenVINO IR: {error}") from error
    return list(nodes.values())
