"""Parses the command line. A command's module is imported only when it runs, so that help is instant."""

import argparse
import logging
import sys
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from ovserve.cli import arguments
from ovserve.cli.arguments import add_engine, add_load_options, add_precision, add_task, within
from ovserve.errors import EngineError, ModelError, RequestError
from ovserve.system.streams import prepare_streams, reader_has_left

_MODEL_HELP = (
    "a name in the repository, as NAME or NAME@2; or a Hugging Face id or a folder, which is pulled if necessary"
)


def main(line: list[str] | None = None) -> int:
    prepare_streams()
    line = sys.argv[1:] if line is None else line
    as_ovms = bool(line) and line[0].startswith("--") and line[0] not in ("--help", "--version")
    options = line if as_ovms else _parse(line)
    logging.basicConfig(format="%(message)s")
    module, function = ("ovms:run_as_ovms" if isinstance(options, list) else options.command).split(":")
    try:
        getattr(import_module(f"ovserve.cli.{module}"), function)(options)
        sys.stdout.flush()
    except (ModelError, RequestError, EngineError, OSError) as error:
        if reader_has_left(error):
            return 0
        print(f"ovserve: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parse(line: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="ovserve",
        description="Pull, convert and serve language models.",
        epilog="OVMS's options also work, with no command: ovserve --model_name m --model_path DIR --rest_port 8000",
    )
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
    run.add_argument("prompt", metavar="PROMPT", nargs="?", help="comes after any text piped to standard input")
    run.add_argument("--system", metavar="TEXT", help="a system message")
    run.add_argument("--image", type=Path, action="append", metavar="FILE", help="an image for the first message")
    run.add_argument("--think", action=argparse.BooleanOptionalAction, help="think first (default: the model's choice)")
    run.add_argument("--max-tokens", type=within(1), metavar="N", help="the most tokens in a reply")
    run.add_argument("--temperature", type=float, metavar="T", help="0 is greedy (default: the model's)")
    run.add_argument("--seed", type=int, metavar="N")
    add_engine(run)
    add_load_options(run)

    pull = command("pull", "models:pull", "convert a model into the next version in the repository")
    pull.add_argument("source", metavar="SOURCE", help="a Hugging Face id or a folder")
    pull.add_argument("--name", help="the name to store it under (default: the id, or the folder's name)")
    pull.add_argument("--revision", metavar="REV", help="a branch, tag or commit on the hub (default: main)")
    pull.add_argument("--if-changed", action="store_true", help="do nothing if this revision has been pulled")
    add_precision(pull)
    add_engine(pull)
    add_task(pull)

    plan = command("plan", "plan:plan", "show where a model would run and the memory it would take, without loading it")
    plan.add_argument("model", metavar="MODEL", help="a name in the repository, a Hugging Face id or a folder")
    plan.add_argument(
        "--profile", metavar="FILE", help="plan for this GPU: a file, igpu, igpu-xe2, arc-a770 or arc-b580"
    )
    plan.add_argument("--json", action="store_true", help="print JSON instead of tables")
    add_precision(plan)
    add_load_options(plan)

    check = command("check", "check:check", "check a model's correctness, memory and speed on this machine's GPU")
    check.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    add_load_options(check)

    compare = command("compare", "compare:compare", "measure how far one precision of a model is from another")
    compare.add_argument("reference", metavar="REFERENCE", help="the more precise model, named as MODEL is")
    compare.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    compare.add_argument(
        "--text",
        type=Path,
        action="append",
        metavar="FILE",
        help="a text to compare on (default: prose, code and a chat)",
    )
    compare.add_argument("--device", help="AUTO (the default), CPU, GPU, GPU.1 and so on")

    serve = command("serve", "serve:serve", "serve models over REST and gRPC")
    serve.add_argument("models", metavar="MODEL", nargs="*", help=f"{_MODEL_HELP} (default: all, loaded on first use)")
    arguments.add_listeners(serve)
    serve.add_argument(
        "--version-policy",
        type=arguments.version_policy,
        metavar="POLICY",
        help="all, latest, latest:2 or specific:1,3 (default: the latest, and others when a request names them)",
    )
    add_engine(serve)
    add_task(serve)
    arguments.add_pooling(serve)
    add_load_options(serve)
    arguments.add_server_options(serve)

    cluster = command("cluster", "cluster:cluster", "serve a model from many workers, on one machine or several")
    cluster.add_argument(
        "file", type=Path, metavar="FILE", help="a TOML file with the model, the topology and the roles"
    )
    arguments.add_listeners(cluster)
    arguments.add_server_options(cluster, follows_folders=False)

    command("list", "models:list_models", "list the models in the repository")
    remove = command("rm", "models:remove", "delete models from the repository")
    remove.add_argument("models", metavar="MODEL", nargs="+", help="NAME for every version, or NAME@2 for one")

    bench = command("bench", "bench:bench", "benchmark a server that speaks OpenAI's chat API", repo=False)
    local = "http://127.0.0.1:8000"  # argparse hides a positional's default from its help when options are intermixed
    bench.add_argument("url", metavar="URL", nargs="?", default=local, help=f"(default: {local})")
    bench.add_argument("--model", help="the model to request (default: the first that the server lists)")
    bench.add_argument("--api-key-file", metavar="FILE", help="holds the API key to send")
    bench.add_argument("--clients", type=within(1), metavar="N", help="time one workload of your own, with N clients")
    bench.add_argument(
        "--prompt-tokens", type=within(1), metavar="N", help="that workload's prompt length (default: 128)"
    )
    bench.add_argument(
        "--output-tokens", type=within(1), metavar="N", help="that workload's reply length (default: 128)"
    )
    bench.add_argument(
        "--rounds", type=within(1), default=3, metavar="N", help="report the median of N rounds (default: 3)"
    )
    bench.add_argument("--json", action="store_true", help="print JSON instead of a table")

    # Only a command's own parser can take a prompt that comes after options.
    if line and line[0] in commands.choices:
        return commands.choices[line[0]].parse_intermixed_args(line[1:])
    return parser.parse_args(line)
