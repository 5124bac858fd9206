"""Following the other replicas, through the store that they share."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from pathlib import Path

from duolane.models.errors import StorageFull
from duolane.models.registry.registry import Registry
from duolane.models.registry.store.base import StoreUnavailable
from duolane.server.deployments.versions.reconciler import Keeper
from duolane.server.deployments.versions.shared_tuning import SharedTuning

POLL_S = 2
CHORES_S = 10
SWEEP_EVERY = 60  # turns of the chores

log = logging.getLogger(__name__)


async def restore_and_follow(registry: Registry, keeper: Keeper, cache_dir: Path) -> None:
    """Load what is stored. A shared store is then followed until the keeper is closed."""
    if registry.shared is None:
        await keeper.restore()
        return
    tuning = SharedTuning(registry.shared, cache_dir, registry.may_write)
    await _try(tuning.exchange)  # before the first plan is compiled
    await keeper.restore()
    keeper.background.start(_poll(keeper))
    keeper.background.start(_do_chores(registry, tuning))
    while keeper.is_restoring:  # the store went down meanwhile, and the polls take over
        await asyncio.sleep(0.1)


async def _poll(keeper: Keeper) -> None:
    was_down = False
    while True:
        try:
            await keeper.refresh()
        except StoreUnavailable as error:
            if not was_down:
                log.error("Loaded models serve on, and changes are refused. %s", error.why)
            was_down = True
        except Exception:
            log.exception("Following the store failed unexpectedly.")
        else:
            if was_down:
                log.info("The store is back.")
            was_down = False
        await asyncio.sleep(POLL_S)


async def _do_chores(registry: Registry, tuning: SharedTuning) -> None:
    """Apart from the polls, so that they never delay one."""
    for turn in itertools.count():
        if not registry.outage:
            await _try(tuning.exchange)
            await _try(registry.blobs.tidy if turn % SWEEP_EVERY else registry.sweep)
        await asyncio.sleep(CHORES_S)


async def _try(chore: Callable[[], None]) -> None:
    """Whatever goes wrong, it has its next turn."""
    try:
        await asyncio.to_thread(chore)
    except (StoreUnavailable, StorageFull, OSError):
        pass
    except Exception:
        log.exception("Tidying the store or sharing tuning results failed unexpectedly.")
