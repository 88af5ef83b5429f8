import io
import os
import pty
import subprocess

import pytest

from ovserve import RequestError
from ovserve.common.config import parse_size
from ovserve.system.streams import read_input
from tests.support.hub import command, run_cli
from tests.support.models import TOY


def test_run_pulls_then_list_and_rm(tmp_path):
    answer = run_cli("run", TOY, "What is 37 + 45?", "--repo", tmp_path, "--temperature", 0)
    assert (answer.stdout, answer.stderr.strip()) == ("The sum is 82.\n", "Ones: 7 + 5 = 12. Tens: 3 + 4 + 1 = 8.")
    assert run_cli("list", "--repo", tmp_path).stdout.splitlines()[1].split()[:3] == ["toy", "1", "int4"]
    assert run_cli("rm", "toy", "absent", "--repo", tmp_path).returncode == 1
    assert run_cli("rm", "toy", "--repo", tmp_path).stdout == "Removed toy@1\n"
    assert not list(tmp_path.iterdir())


def test_run_reads_a_pipe_and_takes_options_anywhere(repository, toy):
    arguments = ["run", "toy", "--repo", repository.root, "--no-think", "--temperature", 0]
    piped, placed = run_cli(*arguments, input="Count from 1 to 3\n"), run_cli(*arguments, "Count from 1 to 3")
    assert (piped.stdout, piped.stderr) == (placed.stdout, placed.stderr) == ("1, 2, 3\n", "")


def test_run_reads_a_pipe_beside_a_prompt(repository, toy):
    line = "run", "toy", "What is my name?", "--repo", repository.root, "--no-think", "--temperature", 0
    assert run_cli(*line, input="\ufeffMy name is Alice.").stdout == "Your name is Alice.\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_text_loses_its_byte_order_mark(monkeypatch, encoding):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("é\r\n模".encode(encoding)), "utf-8"))
    assert read_input() == "é\n模"


def test_piped_bytes_that_are_not_text_are_refused(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9"), "utf-8"))
    with pytest.raises(RequestError, match="not UTF-8 text"):
        read_input()


def test_a_chat_remembers_until_it_is_cleared(repository, toy):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"My name is Alice.\nWhat is my name?\n/clear\nWhat is my name?\n/bye\n")
    line = command("run", "toy", "--repo", repository.root, "--temperature", 0)
    output = subprocess.check_output(line, stdin=terminal, text=True, timeout=300)
    assert output.replace(">>> ", "").splitlines() == ["Noted.", "Your name is Alice.", "You have not told me."]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent", "Hi"], "no model named 'absent'"),
        (["run", "./absent", "Hi"], "neither a folder"),
        (["run", "toy", "Hi", "--temperature", "-1"], "temperature"),
        (["pull", "/no/such/folder"], "neither a folder"),
        (["run", "toy", "Hi", "--device", "npu"], "no device 'NPU'"),
        (["run", "toy", "Hi", "--engine", "genai"], "pull it again with --engine genai"),
        (["serve", "toy", "--tls-cert", "absent.pem"], "both --tls-cert and --tls-key"),
        (["serve", "toy", "--api-key-file", os.devnull], "must hold an API key"),
    ],
)
def test_errors_are_one_line(repository, toy, arguments, message):
    done = run_cli(*arguments, "--repo", repository.root)
    assert (done.returncode, done.stderr.count("\n"), message in done.stderr) == (1, 1, True), done.stderr


def test_sizes():
    assert [parse_size(text) for text in ("12GiB", "12g", " 1.5 GB", "12 GiB", "100B")] == [
        12 << 30,
        12 << 30,
        1_500_000_000,
        12 << 30,
        100,
    ]
    with pytest.raises(ValueError, match="12GiB"):
        parse_size("lots")
    with pytest.raises(ValueError, match="'12' has no unit"):
        parse_size("12")
