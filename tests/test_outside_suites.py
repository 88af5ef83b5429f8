"""Other projects' suites, on small real models. They need the extra `suites`, and `-o asyncio_mode=auto`."""

import json
import subprocess
import sys

import pytest

import ovserve
from tests.support.server import served

pytestmark = pytest.mark.slow
standard = pytest.importorskip("langchain_tests.integration_tests")
langchain_openai, langchain_ollama = map(pytest.importorskip, ("langchain_openai", "langchain_ollama"))
SMOL, MINILM = "HuggingFaceTB/SmolLM2-360M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
# A model of 360 M weights fills in these calls wrongly, or doesn't think of making them.
LARGER, FOR_THE_LARGER = "HuggingFaceTB/SmolLM2-1.7B-Instruct", ("test_tool_calling", "test_unicode_tool_call")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = ovserve.Repository(tmp_path_factory.mktemp("suites"))
    for model in (SMOL, LARGER):
        repository.pull(model, precision="int8")
    with served(SMOL, LARGER, MINILM, "--repo", repository.root) as server:
        yield server


class Served:
    # The suites would skip these: the models take only text, and no traffic is recorded.
    left_out = ("test_pdf_", "test_audio_", "test_image_", "test_anthropic_inputs", "test_stream_time")
    model_override_value = LARGER

    @pytest.fixture(autouse=True)
    def address(self, server, request):
        self.url = f"http://{server.address}"
        self.chat_name = LARGER if request.node.originalname.startswith(FOR_THE_LARGER) else SMOL


class TestOpenAiChat(Served, standard.ChatModelIntegrationTests):
    chat_model_class, supports_json_mode = langchain_openai.ChatOpenAI, True

    @property
    def chat_model_params(self):
        options = {"temperature": 0, "max_tokens": 200, "stream_usage": True}
        return {"model": self.chat_name, "base_url": f"{self.url}/v1", "api_key": "-"} | options


class TestOpenAiResponses(TestOpenAiChat):
    @property
    def chat_model_params(self):
        return super().chat_model_params | {"use_responses_api": True}


class TestOllamaChat(Served, standard.ChatModelIntegrationTests):
    chat_model_class, supports_json_mode, has_tool_choice = langchain_ollama.ChatOllama, True, False
    left_out = (*Served.left_out, "test_tool_choice")

    @property
    def chat_model_params(self):
        return {"model": self.chat_name, "base_url": self.url, "temperature": 0, "num_predict": 200}


class TestOpenAiEmbeddings(Served, standard.EmbeddingsIntegrationTests):
    embeddings_class = langchain_openai.OpenAIEmbeddings

    @property
    def embedding_model_params(self):
        return {"model": MINILM, "base_url": f"{self.url}/v1", "api_key": "-", "check_embedding_ctx_length": False}


class TestOllamaEmbeddings(Served, standard.EmbeddingsIntegrationTests):
    embeddings_class = langchain_ollama.OllamaEmbeddings

    @property
    def embedding_model_params(self):
        return {"model": MINILM, "base_url": self.url}


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_gets_every_token_that_it_asks_for(server, tmp_path, route):
    # It imports transformers, which a torchvision that doesn't match torch would break.
    start = "import runpy, sys; sys.modules['torchvision'] = None; runpy.run_module('guidellm', run_name='__main__')"
    flags = f"""run --backend kind=openai_http,target=http://{server.address},model={SMOL},request_format={route}
        --profile kind=concurrent,streams=4 --data kind=synthetic_text,prompt_tokens=64,output_tokens=32
        --constraint kind=max_requests,count=16 --output kind=json,path=report.json --disable-console"""
    subprocess.run([sys.executable, "-c", start, *flags.split()], cwd=tmp_path, check=True, timeout=300)
    requests = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["requests"]
    assert not requests["errored"]
    assert [request["output_tokens"] for request in requests["successful"]] == [32] * 16
