"""The timing of a language model's steps, on a worker whose steps take 1 ms for each token."""

import asyncio
from types import SimpleNamespace

import pytest

from duolane.backends.steps import BLOCK_TOKENS, GeneratorReport
from duolane.server.deployments import generator
from duolane.server.scheduling.kv_cache import KvCache
from duolane.server.scheduling.messages import Worker

MS = 1_000_000


@pytest.mark.parametrize("promised_after", [0, 10, 28, 32])
def test_no_step_is_timed_that_is_too_long_for_a_pace_promised_meanwhile(
    monkeypatch, promised_after
):
    steps_ms, prices_ms = [], []

    async def probe(dispatcher, model, target, inputs):
        steps_ms.append(len(inputs["tokens"]))
        prices_ms.append(target.costs.profiled_ns(1) / MS)
        run_ns = steps_ms[-1] * MS
        return SimpleNamespace(started_ns=0, ended_ns=run_ns, run_ns=run_ns, paused_ns=0)

    def slack_ns(worker):
        return MS * (30 if len(steps_ms) >= promised_after else 60_000)

    monkeypatch.setattr(generator, "probe", probe)
    handle = SimpleNamespace(worker=Worker(0, "throughput", "cpu"))
    instance = SimpleNamespace(handle=handle, runner=1, device=None)
    report, cache = GeneratorReport(300, 256, 0, 0, "fp32"), KvCache(256, BLOCK_TOKENS)
    timed = generator.Generator(instance, report, 2048, "fp32", None, cache)
    assert asyncio.run(generator.StepProfiler(SimpleNamespace(slack_ns=slack_ns), 0, timed).run())
    assert max(steps_ms[promised_after:]) <= 30
    assert prices_ms[max(1, promised_after)] <= 30  # or a GPU would refuse the next
    assert timed.route.profile.ns_by_rows[8] == 8 * MS and not cache.held_blocks
