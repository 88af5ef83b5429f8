import json
import queue
import runpy
import shutil

import grpc
import numpy as np
import onnx
import pytest
import tritonclient.grpc
import tritonclient.http
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from onnx import helper
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from ovserve.graphs.runtime import ops
from ovserve.protocols.kserve import schema
from tests.support.classic import infer, save, write_scaler
from tests.support.models import ROOT, user
from tests.support.server import eventually, served

COUNT = "<|im_start|>user\nCount from 8 to 11<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
GREEDY = json.dumps({"temperature": 0})
ENDLESS = json.dumps({"max_tokens": 10**5, "ignore_eos": True})


@pytest.fixture(scope="module")
def server(tmp_path_factory, toy):
    root = tmp_path_factory.mktemp("kserve")
    shutil.copytree(toy.folder, root / "toy/1")
    for number in (1, 2):
        write_scaler(root / f"scale/{number}", number)
    (root / "strings").mkdir()
    for file in toy.folder.glob("openvino_detokenizer.*"):
        shutil.copy(file, root / "strings")
    (root / "tokens").mkdir()
    for file in toy.folder.glob("openvino_tokenizer.*"):
        shutil.copy(file, root / "tokens")
    a, b = (ops.parameter([-1], np.int8, name=name) for name in "ab")
    save(root / "sum", [a, b], {"sum": ops.add(a, b), "less": ops.less(a, b)})
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", 3]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "negate", [x], [y])
    (root / "negate/1").mkdir(parents=True)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), root / "negate/1/any name.onnx")
    with served("--repo", root, "--max-sequences", 2, "--max-queue", 1) as server:
        yield server


@pytest.fixture(params=["http", "grpc"])
def triton(request, server):
    module = getattr(tritonclient, request.param)
    with module.InferenceServerClient(server.grpc if request.param == "grpc" else server.address) as client:
        client.module, client.json = module, {"as_json": True} if request.param == "grpc" else {}
        yield client


def tensors(module, **arrays):
    inputs = []
    for name, array in arrays.items():
        array = np.array([array], object if isinstance(array, str) else None) if np.isscalar(array) else array
        inputs.append(module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


def text(result, name="text_output"):
    return result.as_numpy(name)[0].decode()


def test_health_and_metadata(triton):
    assert triton.is_server_live() and triton.is_server_ready() and triton.is_model_ready("scale", "1")
    assert not triton.is_model_ready("absent") and not triton.is_model_ready("scale", "3")
    assert triton.get_server_metadata(**triton.json)["name"] == "ovserve"
    metadata = triton.get_model_metadata("scale", **triton.json)
    assert metadata["versions"] == ["1", "2"]
    assert [(port["name"], port["datatype"], list(map(int, port["shape"]))) for port in metadata["inputs"]] == [
        ("x", "FP32", [-1, 3])
    ]
    config = triton.get_model_config("toy", **triton.json)
    config = config.get("config", config)
    assert (config["input"][0]["data_type"], config["model_transaction_policy"]) == ("TYPE_STRING", {"decoupled": True})


def test_classic_models(triton):
    x = np.random.default_rng(0).random((100_000, 3), np.float32)
    inputs = tensors(triton.module, x=x)
    for model, version, expected in (("scale", "", 2 * x), ("scale", "1", x), ("negate", "", -x)):
        np.testing.assert_array_equal(triton.infer(model, inputs, version).as_numpy("y"), expected)
    a, b = np.array([1, 5], np.int8), np.array([2, -3], np.int8)
    result = triton.infer("sum", tensors(triton.module, b=b, a=a), outputs=[triton.module.InferRequestedOutput("less")])
    assert (result.as_numpy("less").tolist(), result.as_numpy("sum")) == ([True, False], None)
    with pytest.raises(InferenceServerException, match="can't run these inputs"):
        triton.infer("sum", tensors(triton.module, a=a, b=np.zeros(3, np.int8)))
    assert triton.infer("sum", tensors(triton.module, a=a, b=b)).as_numpy("sum").tolist() == [3, 2]


def test_strings_go_in_and_out(triton):
    def only(model, array):
        name = triton.get_model_metadata(model, **triton.json)["inputs"][0]["name"]
        return triton.infer(model, tensors(triton.module, **{name: array}))

    tokens = only("tokens", "Héllo 世界").as_numpy("input_ids")
    output = triton.get_model_metadata("strings", **triton.json)["outputs"][0]["name"]
    assert text(only("strings", tokens.astype(np.int32)), output) == "Héllo 世界"


def test_an_llm_takes_text_or_messages(triton):
    result = triton.infer("toy", tensors(triton.module, text_input=COUNT, sampling_parameters=GREEDY))
    assert (text(result), text(result, "finish_reason")) == ("8, 9, 10, 11", "stop")
    result = triton.infer(
        "toy", tensors(triton.module, messages=json.dumps(user("What is 37 + 45?"))), parameters={"temperature": 0}
    )
    assert (text(result), text(result, "reasoning_output")[:5]) == ("The sum is 82.", "Ones:")
    with pytest.raises(InferenceServerException, match="unknown field `beams`"):
        triton.infer("toy", tensors(triton.module, text_input="Hi", sampling_parameters='{"beams": 2}'))


def test_unload_and_load(triton):
    def state():
        index = triton.get_model_repository_index(**triton.json)
        return next(m["state"] for m in (index["models"] if triton.json else index) if m["name"] == "negate")

    triton.unload_model("negate")
    assert (state(), triton.is_model_ready("negate"), triton.is_server_ready()) == ("UNAVAILABLE", False, True)
    with pytest.raises(InferenceServerException, match="has been unloaded"):
        triton.infer("negate", tensors(triton.module, x=np.zeros((1, 3), np.float32)))
    triton.load_model("negate")
    assert (state(), triton.is_model_ready("negate")) == ("READY", True)
    with pytest.raises(InferenceServerException, match="`config` is not supported"):
        triton.load_model("negate", config="{}")


def test_requests_in_one_grpc_stream_are_independent(server):
    results, module = queue.SimpleQueue(), tritonclient.grpc
    with module.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: results.put(result or error))
        client.async_stream_infer("absent", tensors(module, text_input="Hi"))
        assert "not served here" in str(results.get(timeout=60))
        for name, stream in (("pieces", True), ("whole", False)):
            client.async_stream_infer(
                "toy", tensors(module, text_input=COUNT, sampling_parameters=GREEDY, stream=stream), request_id=name
            )
        texts, unfinished = {"pieces": [], "whole": []}, 2
        while unfinished:
            response = (result := results.get(timeout=60)).get_response()
            texts[response.id].append(text(result))
            unfinished -= response.parameters["triton_final_response"].bool_param
    assert (["".join(texts["pieces"])], len(texts["pieces"]) > 4) == (texts["whole"], True) == (["8, 9, 10, 11"], True)


def test_deadlines_and_cancellation_reach_the_engine(server):
    module = tritonclient.grpc
    inputs = tensors(module, text_input="Hi", sampling_parameters=ENDLESS, stream=True)
    with module.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: None)
        for _ in range(3):
            client.async_stream_infer("toy", inputs)
        eventually(lambda: (server.metric("requests_running"), server.metric("requests_waiting")) == (2, 1))
        with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED"):
            client.infer("toy", inputs)
        client.stop_stream(cancel_requests=True)
        eventually(lambda: not server.metric("requests_running") and not server.metric("requests_waiting"), 10)

        generated = server.metric("generated_tokens_total")
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            client.infer("toy", inputs, client_timeout=1)
        assert server.metric("generated_tokens_total") > generated
        eventually(lambda: not server.metric("requests_running"), 10)


def test_generate(server):
    request = {"id": "7", "text_input": COUNT, "parameters": {"temperature": 0}}
    _, whole, _ = server.fetch("/v2/models/toy/versions/1/generate", request)
    assert [whole[key] for key in ("id", "model_name", "model_version", "text_output")] == [
        "7",
        "toy",
        "1",
        "8, 9, 10, 11",
    ]
    events = [
        json.loads(line[6:]) for line in server.fetch("/v2/models/toy/generate_stream", request)[1].split("\n\n")[:-1]
    ]
    assert "".join(event["text_output"] for event in events) == whole["text_output"]
    assert events[-1]["num_output_tokens"] == whole["num_output_tokens"] > 4
    assert server.fetch("/v2/models/toy/generate", request | {"max_tokens": 1})[1]["finish_reason"] == "length"
    assert server.fetch("/v2/models/scale/generate_stream", request)[:2] == (
        400,
        {"error": "'scale' is a model for tensors, not for generation."},
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "z"}, "no input `z`"),
        ({"shape": [1, 2], "data": [[1, 2]]}, "takes INT8 [-1]"),
        ({"datatype": "INT16"}, "takes INT8 [-1]"),
        ({"datatype": "float"}, "not a datatype"),
        ({"shape": [3]}, "has 2 elements"),
        ({"shape": [-2]}, ">= 0"),
        *(
            ({"data": data}, "array of INT8")
            for data in ([1, 300], [1, 1.5], [1, "2"], [1, None], [1, [2]], [1, 10**30])
        ),
        ({"parameters": {"binary_data_size": 2}}, "don't add up"),
        ({"name": "b"}, "repeat a name"),
    ],
)
def test_a_bad_tensor_is_a_400(server, change, message):
    a, b = ({"name": name, "datatype": "INT8", "shape": [2], "data": [1, 2]} for name in "ab")
    status, body, _ = server.fetch("/v2/models/sum/infer", {"inputs": [a | change, b]})
    assert (status, message in body["error"]) == (400, True), body


def test_json_tensors_and_typed_contents(server):
    assert infer(server, "scale", [[1, 2, 3], [4, 5, 6]]) == (200, [2, 4, 6, 8, 10, 12])
    entry = {"name": "x", "datatype": "FP32", "shape": [1, 3], "contents": {"fp32_contents": [1, 2, 3]}}
    with grpc.insecure_channel(server.grpc) as channel:
        response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(
            service_pb2.ModelInferRequest(model_name="scale", inputs=[entry])
        )
    assert np.frombuffer(response.raw_output_contents[0], np.float32).tolist() == [2, 4, 6]


def test_standard_health_and_reflection(server):
    with grpc.insecure_channel(server.grpc) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        request = health_pb2.HealthCheckRequest()
        assert (
            health.Check(request).status == next(health.Watch(request)).status == health_pb2.HealthCheckResponse.SERVING
        )
        database = ProtoReflectionDescriptorDatabase(channel)
        pool = descriptor_pool.DescriptorPool(database)
        services = {name: pool.FindServiceByName(name) for name in database.get_services()}
        method = services[schema.SERVICE].methods_by_name["ServerMetadata"]
        reply = channel.unary_unary(f"/{schema.SERVICE}/ServerMetadata")(b"")
    assert message_factory.GetMessageClass(method.output_type).FromString(reply).name == "ovserve"


def test_every_field_is_as_tritons_client_has_it():
    def fields(message):
        return {
            (f.name, f.number, f.type, f.is_repeated, f.message_type and f.message_type.full_name)
            for f in message.fields
        }

    ours = schema.POOL.FindFileByName("inference.proto")
    messages = list(ours.message_types_by_name.values())
    for message in messages:
        messages += message.nested_types
        theirs = descriptor_pool.Default().FindMessageTypeByName(message.full_name)
        assert fields(message) <= fields(theirs), message.full_name


def test_every_call_and_data_type_is_as_tritons_client_has_it():
    def facts(pool):
        calls = {
            (m.name, m.input_type.full_name, m.output_type.full_name, m.client_streaming, m.server_streaming)
            for m in pool.FindServiceByName(schema.SERVICE).methods
        }
        return calls | {(value.name, value.number) for value in pool.FindEnumTypeByName("inference.DataType").values}

    assert facts(schema.POOL) <= facts(descriptor_pool.Default())


def test_the_descriptors_are_those_of_the_proto_file(tmp_path):
    runpy.run_path(ROOT / "scripts/compile_proto.py")["compile_to"](target := tmp_path / "fresh")
    fresh = descriptor_pb2.FileDescriptorSet.FromString(target.read_bytes())
    assert fresh == schema.DESCRIPTORS, "run scripts/compile_proto.py"
