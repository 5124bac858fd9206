from benchmarks import generation
from benchmarks.figures import flags
from benchmarks.generation import perplexity, rates, traces, vision
from benchmarks.generation.services import PRECISIONS

PARTS = {"rates": rates, "perplexity": perplexity, "traces": traces, "vision": vision}


def main() -> None:
    parser = flags("generation", generation.__doc__, rounds=5, seconds=10)
    parser.add_argument("part", choices=PARTS, help="what to measure")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    traces.add_flags(parser)
    options = parser.parse_args()
    options.json = options.json.with_stem(f"{options.json.stem}-{options.part}")
    print(PARTS[options.part].measure(options).markdown())


if __name__ == "__main__":
    main()
