"""Mixed texts per second, against the best way to run bare ONNX Runtime, and against Infinity."""

import statistics
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import perf_counter, sleep

import httpx

from benchmarks.figures import Figures, in_turn
from benchmarks.reference import assert_close
from benchmarks.text.bare import Bare, Way
from benchmarks.text.corpus import mixed_texts
from benchmarks.text.services import (
    BULK_CONNECTIONS,
    OURS,
    Duolane,
    bulk_requests,
    bulk_s,
    send,
    serving,
    wait_until_quiet,
    who_served,
)
from duolane.models.spec import Tensor

ROWS = "Engine"
TEXTS = {"minilm": 256, "e5-small": 128, "bert-base": 128}

_INT8 = f"{OURS}, INT8"
_SAMPLES = 64

Contender = Callable[[], float]  # embeds every text, and returns the seconds that it took


def measure(model: str, count: int, options: Namespace, figures: Figures) -> None:
    bare, texts = Bare(model), mixed_texts(count)
    expected = bare.embed(texts)
    ways = _finalists(model, bare.ways(), texts, expected, options.finalists, figures)
    with serving(model, texts, options, figures) as (ours, peers):
        contenders: dict[str, Contender] = {}
        for name, service in {OURS: ours, **peers}.items():
            requests = bulk_requests(service, texts)
            answers = send(service, requests, BULK_CONNECTIONS)
            assert_close(service.embeddings(answers), expected)
            contenders[name] = partial(bulk_s, service, texts)
            if name == OURS:
                figures.note(f"{model}: served by {who_served(answers)}.")
        if options.int8:
            _quantize(ours, texts, expected, figures)
            contenders[_INT8] = partial(bulk_s, ours, texts, precision="int8")
        contenders |= {name: partial(_time_way, way, texts) for name, way in ways.items()}
        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for round_ in range(options.rounds):
            for name in in_turn(contenders, round_):
                wait_until_quiet(ours, *peers.values())
                seconds[name].append(contenders[name]())

    best = min(ways, key=lambda name: statistics.median(seconds[name]))
    figures.note(f"{model}: the best in the rounds was {best}.")
    baselines = {"best ONNX Runtime": best} | {name: name for name in peers}
    for name, times_s in seconds.items():
        for round_, time_s in enumerate(times_s):
            ratios = {
                f"speed / {label}'s": seconds[baseline][round_] / time_s
                for label, baseline in baselines.items()
            }
            figures.add((model, name), {"texts/s": count / time_s} | ratios)


def _finalists(
    model: str,
    ways: Mapping[str, Way],
    texts: Sequence[str],
    expected: Tensor,
    count: int,
    figures: Figures,
) -> dict[str, Way]:
    """Checks every way and keeps the fastest, since rounds of them all would take minutes."""
    seconds = {}
    for name, way in ways.items():
        way(texts[:4])  # opens its sessions
        sleep(0.15)  # lets the threads of the way before this one stop spinning
        start_s = perf_counter()
        embeddings = way(texts)
        seconds[name] = perf_counter() - start_s
        assert_close(embeddings, expected)
    ranked = sorted(ways, key=seconds.__getitem__)
    trials = "; ".join(f"{name}: {len(texts) / seconds[name]:.1f}" for name in ranked)
    figures.note(f"{model}: ONNX Runtime's texts/s in one trial of each way. {trials}.")
    return {f"ONNX Runtime, {name}": ways[name] for name in ranked[:count]}


def _quantize(ours: Duolane, texts: Sequence[str], expected: Tensor, figures: Figures) -> None:
    """With other texts than those timed. The cosine stands in for a check of the answers."""
    samples = {"samples": ("samples.txt", "\n".join(mixed_texts(_SAMPLES, seed="samples")))}
    job = httpx.post(f"{ours.url}/quantize", files=samples, timeout=None, trust_env=False)
    if not job.is_success:
        raise RuntimeError(f"Quantizing {ours.model} gave {job.status_code}: {job.text}")
    answers = send(ours, bulk_requests(ours, texts, precision="int8"), BULK_CONNECTIONS)
    cosines = (ours.embeddings(answers) * expected).sum(axis=1)  # both have length 1
    warnings = " ".join(job.json().get("warnings") or ())
    figures.note(
        f"{ours.model}: INT8's cosine against FP32 has a mean of {cosines.mean():.4f} and a "
        f"minimum of {cosines.min():.4f}. Quantizing took {job.elapsed.total_seconds():.0f} s. "
        f"Served by {who_served(answers)}. {warnings}".strip()
    )


def _time_way(way: Way, texts: Sequence[str]) -> float:
    start_s = perf_counter()
    way(texts)
    return perf_counter() - start_s
