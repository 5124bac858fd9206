"""Following the other replicas, through the store that they share."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from pathlib import Path

from duolane.backends.catalog import SharedTuning
from duolane.models.errors import StorageFull
from duolane.models.registry.registry import Registry
from duolane.models.registry.store.base import StoreUnavailable
from duolane.server.deployments.versions.reconciler import Reconciler

POLL_S = 2
TIDY_S = 10
SWEEP_EVERY = 60  # turns of tidying

log = logging.getLogger(__name__)


async def restore_and_follow(registry: Registry, reconciler: Reconciler, cache_dir: Path) -> None:
    """Load what is stored. A shared store is then followed until the reconciler is closed."""
    if registry.shared is None:
        await reconciler.restore()
        return
    tuning = SharedTuning(registry.shared, cache_dir, registry.may_write)
    await _try(tuning.exchange)  # before the first plan is compiled
    await reconciler.restore()
    reconciler.background.start(_poll(reconciler))
    reconciler.background.start(_tidy(registry, tuning))
    while reconciler.is_restoring:  # the store went down meanwhile, and the polls take over
        await asyncio.sleep(0.1)


async def _poll(reconciler: Reconciler) -> None:
    was_down = False
    while True:
        try:
            await reconciler.refresh()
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


async def _tidy(registry: Registry, tuning: SharedTuning) -> None:
    """Share tuning results and clean the store, in a task that cannot delay the polls."""
    for turn in itertools.count():
        if not registry.outage:
            await _try(tuning.exchange)
            await _try(registry.blobs.tidy if turn % SWEEP_EVERY else registry.sweep)
        await asyncio.sleep(TIDY_S)


async def _try(step: Callable[[], None]) -> None:
    """Run a periodic step in a thread, and never raise."""
    try:
        await asyncio.to_thread(step)
    except (StoreUnavailable, StorageFull, OSError):
        pass
    except Exception:
        log.exception("Tidying the store or sharing tuning results failed unexpectedly.")
