"""Loads the messages and the service of `inference.proto`, which `inference.binpb` holds as compiled descriptors.

A generated module would tie us to protoc's release, and would clash with a client's copy of the same messages in
protobuf's default pool. So they are in a pool of their own.
"""

from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "inference.GRPCInferenceService"
STREAM = "ModelStreamInfer"
DESCRIPTORS = descriptor_pb2.FileDescriptorSet.FromString((files(__package__) / "inference.binpb").read_bytes())

POOL = descriptor_pool.DescriptorPool()
POOL.Add(*DESCRIPTORS.file)
CALLS = tuple(method.name for method in POOL.FindServiceByName(SERVICE).methods if method.name != STREAM)  # unary


def message_type(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"inference.{name}"))
