"""Small tensor models whose outputs show which of them answered."""

import numpy as np

from ovserve.graphs.runtime import ops, ov


def write_scaler(folder, factor, shape=(-1, 3)):
    """y = factor * x"""
    x = ops.parameter(list(shape), np.float32, name="x")
    y = ops.multiply(x, ops.constant(np.full(shape[-1], factor, np.float32)))
    return save(folder, [x], {"y": y})


def save(folder, parameters, outputs):
    for name, node in outputs.items():
        node.output(0).set_names({name})
    folder.mkdir(parents=True, exist_ok=True)
    ov.save_model(ov.Model(list(outputs.values()), parameters), folder / "model.xml", compress_to_fp16=False)
    return folder


def infer(server, model, rows=((1, 1, 1),), name="x"):
    """The status, and the first output's data or the error."""
    tensor = {"name": name, "datatype": "FP32", "shape": np.shape(rows), "data": np.ravel(rows).tolist()}
    status, body, _ = server.fetch(f"/v2/models/{model}/infer", {"inputs": [tensor]})
    return status, body["outputs"][0]["data"] if status == 200 else body["error"]


def factor(server, model):
    status, data = infer(server, model)
    return data[0] if status == 200 else status
