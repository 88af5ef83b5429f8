"""Parses the command line. A command's module is imported only when it runs, so that help is instant."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import version

from ovserve.converters.recipe import DEFAULT_PRECISION, precisions
from ovserve.errors import EngineError, ModelError, RequestError
from ovserve.settings import Settings, parse_size

_MODEL_HELP = "a name in the repository, as NAME or NAME@2; or a Hugging Face id or a folder, pulled if need be"


def main(arguments: list[str] | None = None) -> int:
    options = _parse(sys.argv[1:] if arguments is None else arguments)
    logging.basicConfig(format="%(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what the locale can't
    module, function = options.command.split(":")
    try:
        getattr(import_module(f"ovserve.cli.{module}"), function)(options)
    except BrokenPipeError:  # the reader has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (ModelError, RequestError, EngineError, OSError) as error:
        print(f"ovserve: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="ovserve", description="Pull, convert and serve language models.")
    parser.add_argument("--version", action="version", version=f"ovserve {version('ovserve')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, target: str, summary: str, *, repo: bool = True) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        added.set_defaults(command=target)
        if repo:
            added.add_argument(
                "--repo", metavar="DIR", help="the repository (default: $OVSERVE_REPO, or your data folder)"
            )
        return added

    run = command("run", "run:run", "answer a prompt, or chat if there is none")
    run.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    run.add_argument("prompt", metavar="PROMPT", nargs="?", help="read from standard input if that is not a terminal")
    run.add_argument("--system", metavar="TEXT", help="a system message")
    run.add_argument("--think", action=argparse.BooleanOptionalAction, help="(default: the model's choice)")
    run.add_argument("--max-tokens", type=_within(1), metavar="N", help="the longest reply")
    run.add_argument("--temperature", type=float, metavar="T", help="0 is greedy (default: the model's)")
    run.add_argument("--seed", type=int, metavar="N")
    _add_load_options(run)

    pull = command("pull", "models:pull", "convert a model into the next version in the repository")
    pull.add_argument("source", metavar="SOURCE", help="a Hugging Face id or a folder")
    pull.add_argument("--name", help="(default: the id, or the folder's name)")
    _add_precision(pull)

    plan = command("plan", "plan:plan", "show where a model would run and the memory it would take, without loading it")
    plan.add_argument("model", metavar="MODEL", help="a name in the repository, a Hugging Face id or a folder")
    plan.add_argument(
        "--profile", metavar="FILE", help="plan for this GPU: a file, igpu, igpu-xe2, arc-a770 or arc-b580"
    )
    plan.add_argument("--json", action="store_true", help="print JSON instead of tables")
    _add_precision(plan)
    _add_load_options(plan)

    check = command("check", "check:check", "check a model's correctness, memory and speed on this machine's GPU")
    check.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    _add_load_options(check)

    serve = command("serve", "serve:serve", "serve models over OpenAI's API")
    serve.add_argument("models", metavar="MODEL", nargs="*", help=f"{_MODEL_HELP} (default: all, loaded on first use)")
    serve.add_argument("--host", default="127.0.0.1", help="(default: %(default)s)")
    serve.add_argument("--rest-port", type=_within(0, 65535), default=8000, metavar="PORT", help="(default: 8000)")
    _add_load_options(serve)

    command("list", "models:list_models", "list the models in the repository")
    remove = command("rm", "models:remove", "delete models from the repository")
    remove.add_argument("models", metavar="MODEL", nargs="+", help="NAME for every version, or NAME@2 for one")

    bench = command("bench", "bench:bench", "time a server that speaks OpenAI's chat API", repo=False)
    bench.add_argument("url", metavar="URL", nargs="?", default="http://127.0.0.1:8000", help="(default: %(default)s)")
    bench.add_argument("--model", help="(default: the first that the server lists)")
    bench.add_argument("--api-key-file", metavar="FILE", help="holds the key to send")
    bench.add_argument("--clients", type=_within(1), metavar="N", help="time one workload of your own, with N clients")
    bench.add_argument("--prompt-tokens", type=_within(1), metavar="N", help="its prompts' length (default: 128)")
    bench.add_argument("--output-tokens", type=_within(1), metavar="N", help="its replies' length (default: 128)")
    bench.add_argument("--rounds", type=_within(1), default=3, metavar="N", help="the median is shown (default: 3)")
    bench.add_argument("--json", action="store_true", help="print JSON instead of a table")

    # Only a command's own parser can take a prompt that comes after options.
    if arguments and arguments[0] in commands.choices:
        return commands.choices[arguments[0]].parse_intermixed_args(arguments[1:])
    return parser.parse_args(arguments)


def _add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", type=str.lower, choices=precisions(), help=f"(default: {DEFAULT_PRECISION})")


def _add_load_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", default=Settings.device, help="AUTO (the default), CPU, GPU, GPU.1 and so on")
    add("--context-length", type=_within(1), metavar="N", help="(default: the model's, or what memory allows)")
    add(
        "--memory-limit",
        type=_size,
        metavar="SIZE",
        help="the RAM for each model, such as 12GiB (default: what is available)",
    )
    add("--max-sequences", type=_within(1), default=Settings.max_sequences, metavar="N", help="at once (default: 64)")
    add("--threads", type=_within(1), metavar="N", help="(default: one for each physical core)")


def _within(lowest: int, highest: int = 2**31 - 1) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not lowest <= int(text) <= highest:
            raise argparse.ArgumentTypeError(f"{text} is not from {lowest} to {highest}")
        return int(text)

    return integer


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
