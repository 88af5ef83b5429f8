"""Edits to a graph that was read from a file."""

from ovserve.graphs.runtime import ov


def named(parameter: ov.Node, name: str) -> ov.Node:
    parameter.friendly_name = name
    parameter.output(0).set_names({name})
    return parameter


def replace_input(parameter: ov.Node, source: ov.Output) -> None:
    for target in parameter.output(0).get_target_inputs():
        target.replace_source_output(source)
