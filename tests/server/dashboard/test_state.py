import asyncio
from time import monotonic, thread_time
from types import SimpleNamespace

from duolane.server.dashboard.state import SHARE_OF_A_CORE, Listing

COST_S = 0.005


class CostlyDescriber:
    def __init__(self, *names):
        self.described = 0
        entry = SimpleNamespace(deployment=None, version=SimpleNamespace(number=1))
        models = dict.fromkeys(names, entry)
        self.index = SimpleNamespace(models=models, find=lambda name, version: models[name])

    def describe(self, entry):
        self.described += 1
        until_s = thread_time() + COST_S
        while thread_time() < until_s:
            pass
        return SimpleNamespace(model_dump=lambda **options: {})


def test_pages_share_a_listing_that_is_fresh_and_takes_little_of_the_servers_time():
    async def ask():
        listing, started_s = Listing(describer), monotonic()
        await listing.models()
        describer.index.models["a"] = describer.index.models.pop("b")
        answers = await asyncio.gather(*(listing.models() for _ in range(50)))
        assert all(listing.version("a") for _ in range(50))
        return answers, monotonic() - started_s

    describer = CostlyDescriber("b")
    answers, took_s = asyncio.run(ask())
    assert all(list(answer) == ["a"] for answer in answers)
    assert describer.described <= 3
    assert took_s >= COST_S / SHARE_OF_A_CORE
