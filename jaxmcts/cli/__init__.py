"""The `jaxmcts` command. A subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import gc
import importlib
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from jaxmcts.cli.options import Parser

_COMMANDS = {
    "search": "Search a position, and print the best move.",
    "view": "Search a position, and write its tree as an HTML page.",
    "play": "Play against the engine in the terminal.",
    "match": "Play two agents against each other, and print the score and Elo.",
    "rate": "Play a run's networks against each other, and print their ratings.",
    "train": "Train a network by self-play. The same command resumes.",
}
_TRAIN_EXTRA = ("flax", "optax", "orbax", "rich", "matplotlib")


def _start_quickly() -> None:
    """Settings for a process of our own, most of whose time goes on tracing and compiling."""
    gc.freeze()  # Or each full collection walks all that JAX imported.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(cache / "jaxmcts"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _hyphenated(word: str) -> str:
    """Reads a flag that is spelt as its Python keyword, such as `--c_puct`."""
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _run(argv: Sequence[str]) -> None:
    parser = Parser(prog="jaxmcts", description="Tree search and AlphaZero training in JAX.")
    parser.add_argument("--version", action="store_true", help="print the version, and JAX's")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:
            module = importlib.import_module(f"jaxmcts.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args([_hyphenated(word) for word in argv])
    if args.version:
        print(f"jaxmcts {importlib.metadata.version('jaxmcts')}, jax {jax.__version__}")
    elif "run" in args:
        args.run(args)
    else:
        parser.print_help()


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, by default the process's own, and returns its exit status."""
    if argv is None:
        argv = sys.argv[1:]
        _start_quickly()
    try:
        _run(argv)
        return 0
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130
    except ModuleNotFoundError as error:
        if (error.name or "").split(".")[0] not in _TRAIN_EXTRA:
            raise
        message = (
            f"this needs {error.name}, from the train extra: pip install '.[train]' in a clone"
        )
    except (ValueError, OSError) as error:
        message = " ".join(str(error).splitlines())
    print(f"jaxmcts: error: {message}", file=sys.stderr)
    return 1
