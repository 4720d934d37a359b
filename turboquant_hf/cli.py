"""The `turboquant-hf` command."""

import argparse
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from pydantic import ByteSize, TypeAdapter
from tabulate import tabulate

from turboquant_hf import __version__
from turboquant_hf.recipe import Recipe, describe, presets
from turboquant_hf.selftest import check_kernels, run_self_test

_DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DTYPES = ("auto", "fast", "float32", "bfloat16", "float16")
_TASKS = ("single", "multi-key", "multi-value", "multi-query", "variable-tracking")
_SUITES = (
    "attention",
    "logits",
    "encode",
    "storage",
    "vectors",
    "prefill",
    "decode",
    "memory",
    "startup",
    "host",
    "real",
    "serving",
)


def _positive(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def positive_number(text: str) -> Any:
        if not 0 < (value := kind(text)) < float("inf"):
            raise ValueError(text)
        return value

    return positive_number


def _bytes(text: str) -> int:
    return int(TypeAdapter(ByteSize).validate_python(text))


def _device(text: str) -> str:
    try:
        torch.empty(0, device=text)
    except (RuntimeError, AssertionError, ImportError):
        raise argparse.ArgumentTypeError(f"torch has no device {text!r} here") from None
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("turboquant-hf", description="A packed KV cache for Hugging Face transformers.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    count, prose = _positive(int), "for that model to read; Python's manual if left out"

    def command(name: str, summary: str, dtype: str | None = None, model: str | None = None) -> Any:
        sub = commands.add_parser(
            name, help=summary, description=summary, formatter_class=argparse.ArgumentDefaultsHelpFormatter
        )
        sub.add_argument(
            "--device", type=_device, default="cuda" if torch.cuda.is_available() else "cpu", help="where to run"
        )
        if dtype:
            sub.add_argument("--model", required=model is None, default=model, help="a hub name or a folder")
            meaning = "of the model; auto is the checkpoint's, and fast is float32 where the device would emulate that"
            sub.add_argument("--dtype", default=dtype, choices=_DTYPES, help=meaning)
        return sub

    def takes_text(sub: Any, windows: int) -> None:
        source = sub.add_mutually_exclusive_group()
        source.add_argument(
            "--dataset", default="Salesforce/wikitext:wikitext-2-raw-v1", help="NAME or NAME:SUBSET on the hub"
        )
        source.add_argument("--text", type=Path, help="a UTF-8 text, or a JSON Lines, CSV, TSV or Parquet table")
        sub.add_argument("--split", default="test", help="of the data set")
        sub.add_argument("--column", default="text", help="of the data set or table")
        sub.add_argument("--context", type=count, default=2048, help="tokens a window")
        sub.add_argument("--windows", type=count, default=windows, help="how many")

    def compares(sub: Any, name: str) -> None:
        choices = "auto, a preset, a recipe file, exact, fp8, quanto-4, quanto-2, hqq-4 or hqq-3; repeatable"
        sub.add_argument("--recipe", "--cache", dest="cache", metavar="RECIPE", action="append", help=choices)
        sub.add_argument("--output", type=Path, default=Path("runs") / name, help="the run's folder")

    sub = command("demo", "find a fact in a long text, with the plain cache and with ours", "fast", _DEMO_MODEL)
    sub.add_argument("--tokens", type=count, help="the text's length; 4096 if the model allows")
    sub.add_argument("--recipe", default="auto", help="a preset or a recipe file")

    commands.add_parser("presets", help="list the presets")

    sub = commands.add_parser("plan", help="what fits in some memory, from a model's config alone")
    sub.add_argument("model", help="a hub name or a folder")
    sub.add_argument("--memory", type=_positive(_bytes), required=True, help="such as 24GiB")
    sub.add_argument("--cache-only", action="store_true", help="that memory is all for the cache, and none for weights")
    sub.add_argument("--recipe", action="append", help="a preset or a recipe file; repeatable; all presets if left out")
    sub.add_argument("--tokens", type=count, help="the context to find the largest batch for; the model's if left out")
    sub.add_argument("--batch", type=count, default=1, help="the batch to find the longest context for")

    summary = "an OpenAI-compatible server; takes a model and any option of `transformers serve`"
    sub = commands.add_parser("serve", help=summary, add_help=False, allow_abbrev=False)
    sub.add_argument("--recipe", default="default")

    command("selftest", "check this device's kernels against the reference, and the method against theory")

    sub = command("perplexity", "perplexity and KL from the exact cache, through each cache", "float32")
    takes_text(sub, 8)
    compares(sub, "perplexity")
    sub.add_argument("--prefill", type=count, help="tokens of a window before scoring starts; all but 256, or half")
    sub.add_argument("--attention", help="an attn_implementation; the model's default if left out")
    sub.add_argument(
        "--retrieval", action="store_true", help="hide numbers in the prompt, and score only recalling them"
    )
    sub.add_argument("--step", type=count, default=8, help="tokens fed at a time")

    sub = command("needle", "retrieval over a grid of lengths and depths, through generate()", "auto")
    compares(sub, "needle")
    sub.add_argument("--task", action="append", choices=_TASKS, help="repeatable; single if left out")
    sub.add_argument("--lengths", type=count, nargs="+", default=[1000, 2000], help="contexts, in tokens")
    sub.add_argument("--depths", type=float, nargs="+", default=[0.0, 0.25, 0.5, 0.75, 1.0], help="0 is the start")
    sub.add_argument("--samples", type=count, default=2, help="for each length and depth")
    sub.add_argument("--seed", type=int, default=0, help="of the haystacks")
    sub.add_argument("--question-after", action="store_true", help="ask only once the haystack is packed")

    sub = command("tune", "write a recipe that spends a model's bits where they matter", "float32")
    takes_text(sub, 2)
    goal = sub.add_mutually_exclusive_group(required=True)
    goal.add_argument("--ratio", type=_positive(float), help="times smaller than bf16, at 32,768 tokens")
    goal.add_argument("--max-kl", type=_positive(float), help="mean KL to stay under, in nats")
    sub.add_argument("--output", type=Path, help="the recipe file; named after the model if left out")

    sub = command("bench", "check the kernels, then time them beside the baselines")
    sub.add_argument(
        "--suite", action="append", choices=_SUITES, help="repeatable; all but host, real and serving if left out"
    )
    sub.add_argument("--model", default=_DEMO_MODEL, help="whose keys and queries the real suite reads")
    sub.add_argument("--text", type=Path, help=prose)
    sub.add_argument("--quick", action="store_true", help="fewer cases and shorter timings")
    sub.add_argument("--only", default="", help="run the cases whose name contains this")
    sub.add_argument("--output", type=Path, default=Path("runs/bench"), help="the run's folder")

    sub = commands.add_parser("kernels", help="compile the Triton kernels with no GPU, and report what they cost")
    sub.add_argument(
        "--target", action="append", choices=("sm_75", "sm_80", "sm_89", "sm_90", "gfx942"), help="repeatable"
    )
    sub.add_argument("--recipe", default="default")
    sub.add_argument("--width", type=count, default=128, help="of a head")
    sub.add_argument("--group", type=count, default=4, help="query heads for each KV head")
    sub.add_argument("--masked", action="store_true", help="only a step with a padding mask")
    sub.add_argument("--model", help="report the instructions executed under this model's allotment instead")
    sub.add_argument("--text", type=Path, help=prose)
    return parser


def _selftest(args: argparse.Namespace) -> None:
    rows = check_kernels(torch.device(args.device))
    print(tabulate(rows, "keys", floatfmt=".1e"), "\n\nTurboQuant_prod, 3 bits, width 128:")
    print(tabulate(run_self_test().items(), floatfmt=".5f"))
    if not all(row["passed"] for row in rows):
        sys.exit(f"FAILED: the kernels on {args.device} disagree with the reference")
    print(f"The kernels on {args.device} agree with the reference.")


def _presets(args: argparse.Namespace) -> None:
    print(tabulate([(name, describe(name)) for name in presets()], tablefmt="plain"))


def _serve(args: argparse.Namespace) -> None:
    recipe = Recipe.load(args.recipe)
    try:
        import_module("turboquant_hf.hf.serving").check_release()
        for needed in ("fastapi", "uvicorn", "openai"):
            import_module(needed)
        import_module("turboquant_hf.hf.serving.server").serve(recipe, args.others)
    except RuntimeError as error:  # as which the server reports a model that it cannot load
        raise ValueError(error) from None


def main(argv: list[str] | None = None) -> None:
    args, others = (parser := _parser()).parse_known_args(argv)
    if others and args.command != "serve":
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    if args.command == "demo":
        # Before transformers is imported, which takes seconds.
        print(f"Loading {args.model}", file=sys.stderr)
    own, args.others = {"selftest": _selftest, "presets": _presets, "serve": _serve}.get(args.command), others
    module, extra = {"kernels": "kernel_report"}.get(args.command, args.command), "serve" if own is _serve else "eval"
    try:
        (own or import_module(f"turboquant_hf.eval.{module}").main)(args)
    except ModuleNotFoundError as error:
        sys.exit(f"turboquant-hf {args.command}: {error}; install this package with its [{extra}] extra")
    except (ValueError, OSError) as error:
        sys.exit(f"turboquant-hf {args.command}: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)
