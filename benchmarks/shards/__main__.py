import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import Any

import httpx
import numpy as np
import onnxruntime
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import shards
from benchmarks.figures import Figures, flags, in_turn
from benchmarks.generation.services import HUB_NAME
from benchmarks.servers import Server, duolane, send_model
from benchmarks.shards.projection import Measured, Shape, table
from benchmarks.text.bare import Bare
from benchmarks.text.corpus import mixed_texts
from benchmarks.workloads import text_files
from duolane.server.execution.workers.group import RANK_MAIN, find_mpiexec

ONE, TWO, BOTH = "one device of one core", "two shards", "one device of both cores"
TOKENS, RUNS, ANSWER = 128, 8, 64
BUDGET_MIB = 600  # so that a device has 300, and BERT-base's weights are 415
PROMPTS = ("Why is the sky blue?", "Write a story about a lighthouse.", "Explain binary search.")
ALGORITHMS = ("ring", "reduce_scatter_allgather", "recursive_doubling", "auto")
SHARED_MEMORY = {"UCX_TLS": "self,sm"}
# Through libfabric, since MPICH's UCX does not take loopback for a network.
LOOPBACK_TCP = {
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "MPIR_CVAR_NOLOCAL": "1",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}

BERT, SMOL = f"BERT-base, {TOKENS} tokens", "SmolLM2-135M, a token"
SHAPES = {
    BERT: Shape(12, 12, 1 / 3, 4 * TOKENS * 768),
    SMOL: Shape(9, 3, 0.2, 4 * 576, gathered_bytes=4 * 49152),
}


def main() -> None:
    options = flags("shards", shards.__doc__, rounds=5, seconds=None).parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    figures = Figures(options.json, "What", "How")
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        own_flags = {
            ONE: ("--threads", 1),
            TWO: ("--cpu-devices", 2, "--memory-budget-mib", BUDGET_MIB),
            BOTH: (),
        }
        servers = {
            name: stack.enter_context(duolane(root / name, "--tune-s", 0, *more))
            for name, more in own_flags.items()
        }
        measured = {BERT: encoder(servers, figures, options.rounds)}
        measured[SMOL] = decoder(servers, figures, options.rounds)
    hop_ms = all_reduces(figures)
    print(figures.markdown(), table(measured, hop_ms), sep="\n\n")


def encoder(servers: dict[str, Server], figures: Figures, rounds: int) -> Measured:
    files = text_files("bert-base")
    text = Bare("bert-base").inputs(" ".join(mixed_texts(20)))
    inputs = {name: ids[:, :TOKENS] for name, ids in text.items()}
    assert inputs["input_ids"].size == TOKENS
    [expected] = onnxruntime.InferenceSession(files["model.onnx"]).run(None, inputs)
    body = {
        "inputs": [
            {"name": name, "shape": x.shape, "datatype": "INT64", "data": x.tolist()}
            for name, x in inputs.items()
        ],
        "parameters": {"mode": "latency", "binary_data_output": True},
    }
    # One device runs the same kernels as the shards do. Only its latency lane is used.
    whole = {"backends": {"latency": "opencl", "throughput": "onnxruntime"}}
    model = files["model.onnx"].read_bytes()
    _on_all(servers, whole, lambda server, config: send_model(server, "bert", model, config))

    def run(server: Server) -> dict[str, float]:
        times_ms, errors = [], []
        with _client(server) as client:
            for _ in range(RUNS):
                answer = client.post("/v2/models/bert/infer", json=body).raise_for_status()
                start = int(answer.headers["inference-header-content-length"])
                hidden = np.frombuffer(answer.content[start:], np.float32)
                errors.append(float(np.abs(hidden - expected.ravel()).max()))
                times_ms.append(1000 * answer.elapsed.total_seconds())
        assert max(errors) < 1e-4, f"The answer is off by {max(errors)}."
        return {"ms": statistics.median(times_ms), "largest error, millionths": 1e6 * max(errors)}

    result = _compare(BERT, "bert", servers, figures, rounds, run)
    ranks = _describe(servers[TWO], "bert")["shards"]["ranks"]
    whole_mib = files["model.onnx"].stat().st_size / 2**20
    resident = [round(each.memory_info().rss / 2**20) for each in _ranks(servers[TWO])]
    figures.note(
        f"BERT-base's file has {whole_mib:.0f} MiB, and each device a budget of {BUDGET_MIB // 2}. "
        f"The ranks hold {_shares(ranks, whole_mib)} of it. With Python, MPI and the driver, their "
        f"processes take {resident} MiB."
    )
    for server in servers.values():
        with _client(server) as client:
            client.delete("/models/bert").raise_for_status()
    return result


def decoder(servers: dict[str, Server], figures: Figures, rounds: int) -> Measured:
    def push(server: Server, config: dict[str, Any]) -> None:
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump(config | {"generate": {"cache_tokens": 2048}}, file)
            file.flush()
            command = [Path(sys.executable).with_name("duolane"), "push", "smol", f"hf:{HUB_NAME}"]
            command += ["--config", file.name, "--url", server.address.url]
            subprocess.run(command, check=True, stdout=sys.stderr)

    _on_all(servers, {"backends": {"throughput": "opencl"}}, push)

    def chat(server: Server, prompt: str, tokens: int) -> tuple[str, float]:
        body = {"model": "smol", "messages": [{"role": "user", "content": prompt}]}
        body |= {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        with _client(server) as client:
            started_s = perf_counter()
            answer = client.post("/v1/chat/completions", json=body).raise_for_status().json()
        return answer["choices"][0]["message"]["content"], perf_counter() - started_s

    for prompt in PROMPTS:
        one, two = (chat(servers[name], prompt, ANSWER)[0] for name in (ONE, TWO))
        assert one == two, f"The texts differ:\n{one}\n{two}"

    def run(server: Server) -> dict[str, float]:
        chat(server, PROMPTS[0], 1)  # so that both of these find the prompt in the cache
        ms = 1000 * (chat(server, PROMPTS[0], 1 + ANSWER)[1] - chat(server, PROMPTS[0], 1)[1])
        return {"ms": ms / ANSWER, "tokens/s": 1000 * ANSWER / ms}

    result = _compare(SMOL, "smol", servers, figures, rounds, run)
    whole_mib = _describe(servers[ONE], "smol")["generation"]["weights_mib"]
    ranks = _describe(servers[TWO], "smol")["shards"]["ranks"]
    figures.note(
        f"SmolLM2 gave the same {ANSWER} tokens with and without shards, for {len(PROMPTS)} "
        f"prompts. The ranks hold {_shares(ranks, whole_mib)} of its weights."
    )
    return result


def _compare(
    what: str,
    model: str,
    servers: dict[str, Server],
    figures: Figures,
    rounds: int,
    run: Callable[[Server], dict[str, float]],
) -> Measured:
    for round_ in range(rounds):
        rows = {}
        for name in in_turn(servers, round_):
            for server in servers.values():
                server.wait_until_idle()
            before = _sharded_seconds(servers[name], model)
            rows[name] = run(servers[name])
            if name == TWO:
                summing_s, running_s = _sharded_seconds(servers[name], model) - before
                rows[name]["in all-reduce, %"] = float(100 * summing_s / running_s)
        for name in servers:
            figures.add((what, name), {"speed": rows[ONE]["ms"] / rows[name]["ms"], **rows[name]})
    return Measured(
        SHAPES[what],
        figures.median((what, ONE), "ms"),
        figures.median((what, TWO), "ms"),
        figures.median((what, TWO), "in all-reduce, %") / 100,
        _describe(servers[TWO], model)["shards"]["all_reduces"],
    )


def all_reduces(figures: Figures) -> float:
    """Times MPI's algorithms in shared memory. Returns the milliseconds of a hop over TCP."""
    floats = [shape.summed_bytes // 4 for shape in SHAPES.values()]

    def times_us(algorithm: str, transport: dict[str, str]) -> list[float]:
        env = {"MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM": algorithm, **transport}
        command = [find_mpiexec(), "-n", 2, sys.executable, "-m", "benchmarks.shards.rank", *floats]
        printed = subprocess.check_output([*map(str, command)], env=os.environ | env, timeout=60)
        return json.loads(printed)

    for round_ in range(3):
        for algorithm in in_turn(ALGORITHMS, round_):
            for count, us in zip(floats, times_us(algorithm, SHARED_MEMORY), strict=True):
                figures.add((f"All-reduce of {count} floats", algorithm), {"microseconds": us})
    return min(times_us("ring", LOOPBACK_TCP)) / 2 / 1000


def _on_all(
    servers: dict[str, Server], whole: dict[str, Any], upload: Callable[[Server, Any], object]
) -> None:
    """Upload to all at once, with the config `whole` where there are no shards."""
    configs = [{"shards": 2} if name == TWO else whole for name in servers]
    with ThreadPoolExecutor(len(servers)) as threads:
        list(threads.map(upload, servers.values(), configs))


def _client(server: Server) -> httpx.Client:
    return httpx.Client(base_url=server.address.url, timeout=120, trust_env=False)


def _describe(server: Server, model: str) -> dict[str, Any]:
    with _client(server) as client:
        return client.get(f"/models/{model}").json()


def _sharded_seconds(server: Server, model: str) -> np.ndarray:
    """In all-reduce, and in all."""
    with _client(server) as client:
        families = text_string_to_metric_families(client.get("/metrics").text)
    own = {s.name: s.value for f in families for s in f.samples if s.labels.get("model") == model}
    return np.array(
        [own.get(f"duolane_{n}_seconds_total", 0) for n in ("all_reduce", "sharded_run")]
    )


def _ranks(server: Server) -> list[psutil.Process]:
    return [each for each in server.process.children(True) if each.cmdline()[3:4] == [RANK_MAIN]]


def _shares(ranks: list[dict[str, Any]], whole_mib: float) -> str:
    return " and ".join(f"{rank['weights_mib'] / whole_mib:.1%}" for rank in ranks)


if __name__ == "__main__":
    main()
