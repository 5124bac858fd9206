"""Runs the chosen parts on the chosen models, and prints a table for each part."""

from benchmarks import text
from benchmarks.figures import Figures, flags
from benchmarks.text import bulk, latency, memory, queries
from benchmarks.workloads import TEXT_MODELS, text_files

PARTS = {"latency": latency, "bulk": bulk, "queries": queries, "memory": memory}


def main() -> None:
    parser = flags("text", text.__doc__, rounds=5, seconds=None)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="to run")
    parser.add_argument(
        "--models", nargs="+", choices=TEXT_MODELS, default=["minilm"], help="to run"
    )
    parser.add_argument("--texts", type=int, help="in a round, instead of each part's own number")
    parser.add_argument("--int8", action="store_true", help="bulk: also quantize, and time that")
    parser.add_argument(
        "--finalists", type=int, default=2, help="bulk: ways to run ONNX Runtime in the rounds"
    )
    parser.add_argument("--cold-rounds", type=int, default=1, help="memory: its rounds")
    parser.add_argument(
        "--infinity-batches",
        nargs="*",
        type=int,
        default=(1, 4, 8),
        help="Infinity's batch sizes, of which the fastest is kept. With none, it is left out",
    )
    parser.add_argument("--tune-s", type=float, help="for Duolane, instead of its default")
    options = parser.parse_args()

    for model in options.models:
        text_files(model)  # a missing export should stop the run before it has taken minutes
    for name in options.parts:
        part = PARTS[name]
        figures = Figures(options.json.with_stem(f"{options.json.stem}-{name}"), "Model", part.ROWS)
        for model in options.models:
            part.measure(model, options.texts or part.TEXTS[model], options, figures)
        print(f"## {name.title()}\n\n{figures.markdown()}\n", flush=True)


if __name__ == "__main__":
    main()
