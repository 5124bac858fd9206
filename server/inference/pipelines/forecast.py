"""What a request's steps will ask of their models, before any of their inputs exist."""

from collections.abc import Sequence
from math import ceil

from duolane.models.errors import BadInput
from duolane.models.processing.media import Images, Media, size_of
from duolane.models.spec import Tensors
from duolane.server.deployments.loaded_model import Deployment
from duolane.server.deployments.pipelines.pipeline import BoundPipeline, Seen, in_step
from duolane.server.deployments.routes import Routes
from duolane.server.scheduling.crops import KEPT_CALLERS, ONE, STALE_COUNTS_NS, Count
from duolane.server.scheduling.messages import Mode, Route
from duolane.server.scheduling.pipelines import Stage


class Forecast:
    """Goes by what each step asked for in the caller's last request of about the same size."""

    def __init__(self, pipeline: BoundPipeline, inputs: Tensors | Media, caller: str) -> None:
        self._pipeline = pipeline
        self._caller = caller
        self._inputs = inputs
        if isinstance(inputs, Media):
            self.rows, self._values = len(inputs.items), max(1, size_of(inputs))
        else:
            first = next(iter(inputs.values()))
            self.rows, self._values = max(1, len(first) if first.ndim else 1), max(1, first.size)
        self._octave = 0 if isinstance(inputs, Images) else (self._values // self.rows).bit_length()

    def stages(
        self, chosen: Sequence[Deployment], mode: Mode | None, wait_ns: int, now_ns: int
    ) -> list[Stage]:
        """`wait_ns` is for a thread to decode in."""
        stages: list[Stage] = []
        counts: list[Count] = []  # each step's items, for one of the request's
        is_media = isinstance(self._inputs, Media)
        for index, (step, deployment) in enumerate(zip(self._pipeline.steps, chosen, strict=True)):
            history, count = self._pipeline.history, ONE
            if step.crops_of is not None:
                count = counts[step.crops_of].times(
                    history[step.crops_of].crops.expect(self._caller, now_ns)
                )
            counts.append(count)
            routes, size = self._expected(index, deployment)
            handling_ns = row_handling_ns = 0
            if is_media and not step.after:
                handling_ns = wait_ns + history[index].preparing.usual_ns(self._values, now_ns)
            elif is_media and not routes.packing:
                row_handling_ns = history[index].preparing.usual_ns(1, now_ns)
            targets: Sequence[Route] = routes.targets
            if mode and not (targets := [each for each in targets if each.worker.mode == mode]):
                raise in_step(step.name, BadInput(f"The {mode} lane cannot run it."))
            is_batched = bool(routes.packing) or deployment.model.facts.findings.batching.enabled
            size = size if count is ONE else size.times(count)
            stages.append(
                Stage(targets, size, step.after, handling_ns, row_handling_ns, is_batched)
            )
        return stages

    def note(
        self, index: int, chosen: Deployment, routes: Routes, size: int, items: int, now_ns: int
    ) -> None:
        """A step has asked for `size` rows or tokens in all, for `items` pictures or texts."""
        units = self._values if routes.packing else items or self.rows
        seen = self._pipeline.seen[index]
        seen[self._key(chosen)] = Seen(routes.signature, bool(routes.packing), size / units, now_ns)
        if len(seen) > KEPT_CALLERS:
            del seen[next(iter(seen))]

    def forget_stale(self, chosen: Sequence[Deployment], now_ns: int) -> None:
        """After a refusal. A size that keeps requests out would never be corrected."""
        for seen, key in zip(self._pipeline.seen, map(self._key, chosen), strict=True):
            if key in seen and now_ns - seen[key].noted_ns > STALE_COUNTS_NS:
                del seen[key]

    def _key(self, deployment: Deployment) -> tuple[str, int, str]:
        return self._caller, self._octave, deployment.precision

    def _expected(self, index: int, deployment: Deployment) -> tuple[Routes, Count]:
        step, model, inputs = self._pipeline.steps[index], deployment.model, self._inputs
        facts, max_batch = model.facts, deployment.config.max_batch
        is_rows = isinstance(inputs, Media) or facts.findings.batching.enabled
        if not (step.after or isinstance(inputs, Media)):  # it is known exactly
            own = {name: inputs[source.name] for name, source in step.inputs.items()}
            routes, size = model.routes.for_inputs(own, max_batch)
            size = sum(routes.packing.lengths(own)) if routes.packing else size
            return routes, Count(size, size, size)
        if seen := self._pipeline.seen[index].get(self._key(deployment)):
            routes = model.routes.for_shape(seen.signature, max_batch, seen.is_packed)
            units = self._values if seen.is_packed else self.rows
            size = ceil(seen.size * units) if is_rows or seen.is_packed else 1
            return routes, Count(size // 2 if seen.is_packed else size, size, size)
        routes = model.routes.for_shape(facts.home or ((1,),) * len(facts.spec.inputs), max_batch)
        size = self.rows if is_rows else 1
        is_unknown = not facts.home or (
            facts.has_variable_shapes and not isinstance(inputs, Images)
        )
        # A guess must not refuse the run that would correct it.
        return routes, Count(0, 0, size) if is_unknown else Count(size, size, size)
