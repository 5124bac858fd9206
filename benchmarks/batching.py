"""What batching gains at 32 connections: on wide, and on minilm with 8 to 64 tokens."""

from collections.abc import Sequence

import httpx

from benchmarks.figures import Figures, flags, in_turn
from benchmarks.reference import Reference
from benchmarks.servers import Server, duolane_serving, upload
from duolane.server.loadgen.client import closed_loop, require_ok
from duolane.server.loadgen.wire import EncodedRequest

MODELS = ("wide", "minilm")
CONNECTIONS = 32


def main() -> None:
    parser = flags("batching", __doc__, rounds=5, seconds=1.5)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="to run")
    parser.add_argument("--mode", choices=("auto", "throughput"), default="auto", help="to ask for")
    options = parser.parse_args()

    figures = Figures(options.json, "Model")
    for model in options.models:
        reference = Reference(model)
        twin = f"{model}-unbatched"
        with duolane_serving(model, options.data_dir) as server:
            upload(server, model, name=twin, config={"batching": False}, wait="tuned")
            requests = {
                name: reference.requests(server.address, {"mode": options.mode}, name)
                for name in (model, twin)
            }
            for each in requests.values():
                reference.check(server.address, each)
                _rate(server, each, options.seconds)  # the server learns what its batches cost
            server.wait_until_idle()
            for round_ in range(options.rounds):
                rates = {
                    name: _rate(server, requests[name], options.seconds)
                    for name in in_turn(requests, round_)
                }
                figures.add(
                    (model,),
                    {
                        "batched, requests/s": rates[model],
                        "unbatched, requests/s": rates[twin],
                        "gain": rates[model] / rates[twin],
                    },
                )
            # The other benchmarks share this folder, and would have to load the twin.
            url = f"http://{server.address}/models/{twin}"
            httpx.delete(url, timeout=60, trust_env=False).raise_for_status()
    print(figures.markdown())


def _rate(server: Server, requests: Sequence[EncodedRequest], seconds: float) -> float:
    answers = list(map(require_ok, closed_loop(server.address, requests, CONNECTIONS, seconds)))
    return len(answers) / (max(a.done_s for a in answers) - min(a.sent_s for a in answers))


if __name__ == "__main__":
    main()
