"""The messages of `inference.GRPCInferenceService`, with the field numbers that KServe and Triton use.

They are in a pool of their own, so that a client's copy of them can be imported into the same process.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "inference.GRPCInferenceService"
STREAM = "ModelStreamInfer"
CALLS = (
    *("ServerLive", "ServerReady", "ServerMetadata", "ModelReady", "ModelMetadata", "ModelConfig", "ModelInfer"),
    *("RepositoryIndex", "RepositoryModelLoad", "RepositoryModelUnload"),
)
_DATA_TYPES = "INVALID BOOL UINT8 UINT16 UINT32 UINT64 INT8 INT16 INT32 INT64 FP16 FP32 FP64 STRING BF16"
_MODEL = "name:string version:string"
_TENSOR = "name:string datatype:string shape:[int64] parameters:{InferParameter} contents:InferTensorContents"
_CONTROL = "repository_name:string model_name:string parameters:{ModelRepositoryParameter}"

# Fields count from 1, or from their own `=N`. [T] is repeated, {T} is a map from strings, and ?T is in the one oneof.
_MESSAGES = {
    "ServerLiveRequest": "",
    "ServerLiveResponse": "live:bool",
    "ServerReadyRequest": "",
    "ServerReadyResponse": "ready:bool",
    "ServerMetadataRequest": "",
    "ServerMetadataResponse": "name:string version:string extensions:[string]",
    "ModelReadyRequest": _MODEL,
    "ModelReadyResponse": "ready:bool",
    "ModelMetadataRequest": _MODEL,
    "ModelMetadataResponse": "name:string versions:[string] platform:string "
    "inputs:[ModelMetadataResponse.TensorMetadata] outputs:[ModelMetadataResponse.TensorMetadata]",
    "ModelMetadataResponse.TensorMetadata": "name:string datatype:string shape:[int64]",
    "ModelConfigRequest": _MODEL,
    "ModelConfigResponse": "config:ModelConfig",
    "ModelConfig": "name:string platform:string max_batch_size:int32=4 input:[ModelInput] output:[ModelOutput] "
    "model_transaction_policy:ModelTransactionPolicy=19",
    "ModelInput": "name:string data_type:DataType dims:[int64]=4 optional:bool=8",
    "ModelOutput": "name:string data_type:DataType dims:[int64]",
    "ModelTransactionPolicy": "decoupled:bool",
    "InferParameter": "bool_param:?bool int64_param:?int64 string_param:?string "
    "double_param:?double uint64_param:?uint64",
    "InferTensorContents": "bool_contents:[bool] int_contents:[int32] int64_contents:[int64] uint_contents:[uint32] "
    "uint64_contents:[uint64] fp32_contents:[float] fp64_contents:[double] bytes_contents:[bytes]",
    "ModelInferRequest": "model_name:string model_version:string id:string parameters:{InferParameter} "
    "inputs:[ModelInferRequest.InferInputTensor] outputs:[ModelInferRequest.InferRequestedOutputTensor] "
    "raw_input_contents:[bytes]",
    "ModelInferRequest.InferInputTensor": _TENSOR,
    "ModelInferRequest.InferRequestedOutputTensor": "name:string parameters:{InferParameter}",
    "ModelInferResponse": "model_name:string model_version:string id:string parameters:{InferParameter} "
    "outputs:[ModelInferResponse.InferOutputTensor] raw_output_contents:[bytes]",
    "ModelInferResponse.InferOutputTensor": _TENSOR,
    "ModelStreamInferResponse": "error_message:string infer_response:ModelInferResponse",
    "RepositoryIndexRequest": "repository_name:string ready:bool",
    "RepositoryIndexResponse": "models:[RepositoryIndexResponse.ModelIndex]",
    "RepositoryIndexResponse.ModelIndex": "name:string version:string state:string reason:string",
    "ModelRepositoryParameter": "bool_param:?bool int64_param:?int64 string_param:?string bytes_param:?bytes",
    "RepositoryModelLoadRequest": _CONTROL,
    "RepositoryModelLoadResponse": "",
    "RepositoryModelUnloadRequest": _CONTROL,
    "RepositoryModelUnloadResponse": "",
}
_Field = descriptor_pb2.FieldDescriptorProto


def _add_fields(message: Any, full_name: str, fields: str) -> None:
    number = 0
    for field in fields.split():
        name, _, rest = field.partition(":")
        kind, _, own_number = rest.partition("=")
        number, element = int(own_number or number + 1), kind.strip("[]{}?")
        added = message.field.add(name=name, number=number)
        added.label = _Field.LABEL_REPEATED if kind[0] in "[{" else _Field.LABEL_OPTIONAL
        if kind[0] == "?":
            added.oneof_index = 0
        if kind[0] == "{":
            entry = message.nested_type.add(name=f"{name.title()}Entry", options={"map_entry": True})
            _add_fields(entry, "", f"key:string value:{element}")
            element = f"{full_name}.{entry.name}"
        if element.islower():
            added.type = _Field.Type.Value(f"TYPE_{element.upper()}")
        else:
            added.type = _Field.TYPE_ENUM if element == "DataType" else _Field.TYPE_MESSAGE
            added.type_name = f".inference.{element}"
    if "?" in fields:
        message.oneof_decl.add(name="parameter_choice")


def _describe() -> descriptor_pb2.FileDescriptorProto:
    file = descriptor_pb2.FileDescriptorProto(name="inference.proto", package="inference", syntax="proto3")
    values = [{"name": f"TYPE_{name}", "number": number} for number, name in enumerate(_DATA_TYPES.split())]
    file.enum_type.add(name="DataType", value=values)
    added: dict[str, Any] = {}
    for full_name, fields in _MESSAGES.items():
        parent, _, name = full_name.rpartition(".")
        added[full_name] = (added[parent].nested_type if parent else file.message_type).add(name=name)
        _add_fields(added[full_name], full_name, fields)
    methods = file.service.add(name=SERVICE.partition(".")[2]).method
    for call in (*CALLS, STREAM):
        request = f".inference.{call.replace('Stream', '')}Request"
        method = methods.add(name=call, input_type=request, output_type=f".inference.{call}Response")
        method.client_streaming = method.server_streaming = call == STREAM
    return file


POOL = descriptor_pool.DescriptorPool()
POOL.Add(_describe())


def message_type(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"inference.{name}"))
