"""The `fx-fuser` command. Each subcommand imports what it needs, so that `--help` does not wait for torch."""

import argparse
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from fx_fuser.errors import FuserError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except FuserError as error:
        print(f"fx-fuser: {error}", file=sys.stderr)
        return 1
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fx-fuser", description="A fusion compiler for PyTorch.")
    commands = parser.add_subparsers(title="commands", required=True)

    demo = commands.add_parser("demo", help="fuse a small transformer block, check it against eager, show its kernels")
    demo.add_argument("--html", type=Path, metavar="PATH", help="also write the report as a page")
    demo.set_defaults(run=_demo)

    doctor = commands.add_parser("doctor", help="check torch, the GPU, the compilers and the cache")
    doctor.set_defaults(run=_doctor)

    cache = commands.add_parser("cache", help="show or clear the kernel cache")
    cache.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    cache.set_defaults(run=_cache)

    run = commands.add_parser("run", help="run a script written for nvFuser, or a saved reproducer")
    run.add_argument("script", type=Path)
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    run.set_defaults(run=_run)
    return parser


def _demo(arguments: argparse.Namespace) -> int:
    from fx_fuser.cli.demo import demo

    return demo(arguments.html)


def _doctor(arguments: argparse.Namespace) -> int:
    from fx_fuser.cli.doctor import doctor

    return _say(*doctor())


def _cache(arguments: argparse.Namespace) -> int:
    from fx_fuser.cli.doctor import clear_cache, show_cache

    return _say(*(clear_cache() if arguments.action == "clear" else show_cache()))


def _run(arguments: argparse.Namespace) -> int:
    from fx_fuser.definition.scripts import ScriptError, run_script

    try:
        run_script(arguments.script, arguments.arguments)
    except ScriptError:
        raise
    except FuserError:  # the traceback names the script's line
        traceback.print_exc()
        return 1
    return 0


def _say(text: str, status: int) -> int:
    print(text)
    return status
