import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import ovserve
from ovserve.chat.attachments import Attachments
from ovserve.chat.images import ImageReader
from ovserve.chat.media import read_media
from ovserve.chat.messages import ImageSource, Message
from ovserve.common.config import EngineConfig
from ovserve.engine.image_encoder import ImageEncoder
from ovserve.engine.stored_model import StoredModel
from tests.support.hub import run_cli
from tests.support.images import draw, image_part, in_base64, saved
from tests.support.models import DIRECT, TOY, qwen_template, unpack, user

SIDES = "The image is red on the left and blue on the right."
UNREADABLE = ("../closed.png", "a" * 300, "a%00b.png", "a\0", "loop.png", "a%20b.png/c", "a/" * 9999)
HALVES = draw(320, 224, ("red", "blue"))


def describe(llm, image):
    return llm.chat(user([{"type": "image", "image": image}, {"type": "text", "text": "What is this?"}]), **DIRECT).text


def rotated_photo():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(HALVES.rotate(90, expand=True), "JPEG", exif=exif)


def transparent():
    image = HALVES.convert("RGBA")
    image.paste((0, 0, 0, 0), (160, 0, 320, 224))
    return image


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (rotated_photo(), SIDES),
        (saved(HALVES.convert("CMYK"), "JPEG"), SIDES),
        (saved(HALVES.convert("P")), SIDES),
        (saved(HALVES, "WEBP"), SIDES),
        (saved(HALVES, "GIF", save_all=True, append_images=[draw(320, 224)]), SIDES),
        (saved(HALVES, "MPO", save_all=True, append_images=[draw(320, 224)]), SIDES),
        (saved(transparent()), SIDES.replace("blue", "white")),
        (saved(transparent().convert("P")), SIDES.replace("blue", "white")),
        (saved(Image.new("L", (99, 99), 128)), "The image is gray."),
        (saved(Image.new("I;16", (99, 99), 0x8000)), "The image is gray."),
        (saved(draw(1, 1)), "The image is red."),
    ],
    ids=["exif", "cmyk", "palette", "webp", "gif", "mpo", "alpha", "palette-alpha", "grey", "16-bit", "one-pixel"],
)
def test_images_as_they_are_saved(qwen_llm, data, text):
    assert describe(qwen_llm, data) == text


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (saved(Image.new("1", (9000, 9000))), "at most 80,000,000 pixels"),
        (saved(draw(2010, 10)), "200 times"),
        (saved(HALVES)[:200], "cut short"),
        (saved(HALVES, "TIFF"), "send PNG"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        ("data:video/mp4;base64,AAAA", "Video"),
        (str(TOY / "config.json"), "data URL"),
        ((TOY / "config.json").as_uri(), "--media-folder"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_cant_be_read_is_named(qwen_llm, image, message):
    with pytest.raises(ovserve.RequestError, match=message):
        describe(qwen_llm, image)


def test_urls_and_files_are_read_only_where_allowed(tmp_path):
    (tmp_path / "open/folder").mkdir(parents=True)
    (tmp_path / "open/a b.png").write_bytes(b"open")
    (tmp_path / "closed.png").write_bytes(b"closed")
    (tmp_path / "open/loop.png").symlink_to(tmp_path / "open/loop.png")
    (tmp_path / "open/link.png").symlink_to(tmp_path / "closed.png")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "open")
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        allowing = EngineConfig(media_hosts=(host,), media_folder=str(tmp_path / "open"))
        for url in (f"http://{host}/a%20b.png", (tmp_path / "open/a b.png").as_uri()):
            assert read_media(url, allowing) == b"open"
            with pytest.raises(ovserve.RequestError, match="--media-"):
                read_media(url, EngineConfig())
        for url, message in (
            (f"http://{host}/folder", "answered 301"),
            (f"http://{host}@localhost:{server.server_port}/a%20b.png", "aren't fetched from localhost"),
            ((tmp_path / "open/link.png").as_uri(), "--media-folder"),
            *((f"{(tmp_path / 'open').as_uri()}/{name}", "--media-folder") for name in UNREADABLE),
        ):
            with pytest.raises(ovserve.RequestError, match=message):
                read_media(url, allowing)
        server.shutdown()


@pytest.mark.parametrize("url", ["bm90IGEgcGhvdG8K", "http://127.0.0.1/a.png", in_base64({})[:200], "%"])
@pytest.mark.parametrize("role", ["user", "tool"])
def test_an_unreadable_image_in_the_history_becomes_a_note(toy, role, url):
    attachments = Attachments(ImageReader(toy.manifest.images, 32, 2**21), EngineConfig(), 0)
    history = [Message(role, ["See:", ImageSource(url), ImageSource(in_base64({}))]), Message("user", ["Well?"])]
    assert len(attachments.read(history, "", 4096)) == 1
    assert history[0].parts[1].startswith("[An image was left out here. ") and history[0].parts[2].url
    with pytest.raises(ovserve.RequestError):
        attachments.read([Message("user", [ImageSource(url)])], "", 4096)


def test_a_chat_goes_on_after_a_tool_returned_a_bad_image(qwen_llm):
    call = {"id": "c", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}
    result = {"role": "tool", "tool_call_id": "c", "content": [{"type": "image", "image": b"not a photo"}]}
    history = [*user("What is the weather in Paris?"), {"role": "assistant", "tool_calls": [call]}, result]
    assert qwen_llm.chat(history + user("What is 1 + 2?"), **DIRECT).text == "The sum is 3."


@pytest.mark.parametrize(("count", "kept"), [(100, 100), (101, 81), (120, 100), (121, 81)])
def test_the_oldest_screenshots_are_left_out_in_steps(toy, count, kept):
    attachments, source = Attachments(ImageReader(toy.manifest.images, 32, 2**21), EngineConfig(), 0), in_base64({})
    history = [Message("tool", [ImageSource(source)]) for _ in range(count)]
    assert len(attachments.read(history, "", 10**6)) == kept
    assert [isinstance(message.parts[0], str) for message in history] == [True] * (count - kept) + [False] * kept
    with pytest.raises(ovserve.RequestError, match="A message may have 100 images"):
        attachments.read([Message("user", [ImageSource(source)] * 101)], "", 10**6)


def test_two_salts_share_nothing_of_an_image(toy):
    reader = ImageReader(toy.manifest.images, 32, 2**21)
    first, again, other = (reader.read(saved(HALVES), salt) for salt in "aab")
    assert first is again and first.pixels == other.pixels and first.pixels is not other.pixels
    encoder = ImageEncoder(StoredModel(toy.folder), EngineConfig())
    for image in (first, again, other):
        encoder.encode(image).result()
    assert encoder.computed == 2 * first.rows * first.columns


def test_the_tower_matches_transformers(toy_fp16):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (250, 410, 3), np.uint8))
    inputs = transformers.Qwen2VLImageProcessorPil.from_pretrained(TOY)(noise, return_tensors="pt")
    model = transformers.AutoModelForImageTextToText.from_pretrained(TOY, dtype=torch.float32)
    with torch.no_grad():
        expected = model.model.visual(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output.numpy()
    image = ImageReader(toy_fp16.manifest.images, 32, 2**21).read(saved(noise))
    features = ImageEncoder(StoredModel(toy_fp16.folder), EngineConfig(exact=True)).encode(image).result()
    np.testing.assert_allclose(features, expected, atol=2e-3 * np.abs(expected).max())


def test_a_large_photo_is_scaled_down(toy):
    image = ImageReader(toy.manifest.images, 32, 2**21).read(saved(draw(4032, 3024), "JPEG"))
    assert (image.columns, image.rows) == (52, 39)


def test_an_adopted_export_sees_too(tmp_path):
    shutil.copyfile(qwen_template(), unpack("dense-awq", tmp_path) / "chat_template.jinja")
    with ovserve.LLM(tmp_path) as llm:
        assert describe(llm, saved(HALVES)) == SIDES


def test_a_model_without_a_tower_says_so(smol):
    with ovserve.LLM(smol.folder) as llm:
        assert llm.chat(
            [*user([image_part()]), {"role": "assistant", "content": "No."}, *user("Hi")], max_tokens=1
        ).tokens
        with pytest.raises(ovserve.RequestError, match="doesn't take images"):
            llm.chat(user([image_part()]))


def test_run_takes_an_image(qwen_toys, tmp_path):
    HALVES.save(tmp_path / "a b.png")
    done = run_cli(
        "run", "dense", "What is this?", "--image", tmp_path / "a b.png", "--temperature", 0, "--repo", qwen_toys.root
    )
    assert done.stdout == f"{SIDES}\n", done.stderr
