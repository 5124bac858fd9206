"""Generations on one device: which are admitted, when a step runs, and what is in it.

A step gives a token to each of a generator's sequences that is past its prompt. A prompt is a
batch on the timeline, due with its first token, and while it is first each step takes a chunk.
Short prompts right behind it share its last step.
"""

from collections.abc import Collection, Iterable
from operator import attrgetter

from msgspec.structs import replace

from duolane.server.scheduling.cadence import Cadence, Kind, Span, makes_late
from duolane.server.scheduling.demand import DeviceDemand
from duolane.server.scheduling.messages import Request, Route, Worker
from duolane.server.scheduling.occupancy import HELD_PER_FREE
from duolane.server.scheduling.policy import MARGIN, PATIENCE_NS, PIECE_NS, STRETCH
from duolane.server.scheduling.prompts import Chunks, find_prefix, prompt_size
from duolane.server.scheduling.sequences import (
    UNIT_NS,
    Shortage,
    StartStep,
    StepRoute,
    TokenSequence,
    Unpromised,
)
from duolane.server.scheduling.timeline import NEVER, Batch, Ticket, Timeline

# Only this part of `per_token_ms` is planned: the promise is for every one of hundreds of gaps.
PLANNED_GAP = 0.75
# Steps may take this part of the planned gap, so that other work always gets on.
STEPS_SHARE = 0.9

# Beyond what is promised, steps and other work take turns of this length.
TURN_NS = 50_000_000

_TURN = attrgetter("stepped_ns")  # generators take turns too, so each has a step in every gap


class Pacer:
    def __init__(self, timeline: Timeline, demand: DeviceDemand) -> None:
        self._timeline = timeline
        self._demand = demand
        self.routes: list[StepRoute] = []  # those with sequences
        self._prompts: dict[Batch, TokenSequence] = {}
        # By worker: a step, or a stuck run in its place. Only joined timelines have several.
        self._stepping: dict[int, Batch] = {}
        self._turn_used_ns = 0  # by steps, while other work waited
        self._stepped_ns = 0
        self._chunk_ns = PIECE_NS
        self.wake_ns = NEVER

    @property
    def is_idle(self) -> bool:
        return not (self.routes or self._stepping)

    @property
    def devices(self) -> set[str]:
        ways = (*(r.decoding for r in self.routes), *(b.route for b in self._stepping.values()))
        return {way.worker.device for way in ways}

    def keeps_pace(self, now_ns: int) -> bool:
        """Whether the steps that it has taken over can follow each other as was promised."""
        if (cadence := self._timeline.cadence) is None:
            return True
        # A step that began beside other generators' steps has left no time for those.
        steps = self._stepping.values() if len(self.devices) > 1 else ()
        return (
            cadence.step_ns <= STEPS_SHARE * cadence.gap_ns
            and all(now_ns + step.left_ns(now_ns) <= cadence.start_by_ns for step in steps)
            and not self._is_blocked(cadence, now_ns)
        )

    def take_over(self, pacers: Iterable["Pacer"], devices: Collection[str], now_ns: int) -> None:
        """Go on with others' generations on these devices, as timelines are joined or parted."""
        for other in pacers:
            self.routes += [r for r in other.routes if r.decoding.worker.device in devices]
            self._prompts |= {b: s for b, s in other._prompts.items() if s.route in self.routes}
            steps = other._stepping.items()
            self._stepping |= {id: b for id, b in steps if b.route.worker.device in devices}
            self._stepped_ns = max(self._stepped_ns, other._stepped_ns)
            self._chunk_ns = min(self._chunk_ns, other._chunk_ns)
        self._renew_cadence(now_ns)

    def admit(self, sequence: TokenSequence, route: StepRoute, now_ns: int) -> Unpromised | None:
        """Give the sequence its blocks and its prompt a place, or say why not."""
        cache = route.cache
        route.decoding.costs.age(now_ns)
        route.prefilling.costs.age(now_ns)
        found = find_prefix(sequence, route)
        sequence.computed = sequence.cached_tokens = len(found) * cache.block_tokens
        if refusal := _too_tight(sequence, route):
            return refusal
        total = cache.blocks_for(sequence.longest)
        if shortage := _lack_of_room(sequence, route, cache.free_after(found, total)):
            return self._refuse(shortage, route)
        if not (self._timeline.cadence or self._timeline.can_go_in_turn(now_ns)):
            return self._refuse("others", route, self._timeline.backlog_ns(now_ns))
        prompt = _prompt_batch(sequence, route, now_ns)
        cadence = self._cadence(now_ns, (sequence, route))
        if refusal := self._place(prompt, sequence, route, cadence, now_ns):
            return refusal
        sequence.blocks, sequence.route = cache.take(found, total), route
        self._prompts[prompt] = sequence
        route.sequences.append(sequence)
        if route not in self.routes:
            self.routes.append(route)
            route.stepped_ns = now_ns  # its turn comes after those that have been waiting
        self._timeline.cadence, self._chunk_ns = cadence, cadence.chunk_ns
        return None

    def end(self, sequence: TokenSequence, now_ns: int) -> None:
        """Free its blocks at once. A step that is writing to them ends before the next begins."""
        if (route := sequence.route) is None:
            return
        route.cache.release(sequence.blocks)
        route.sequences.remove(sequence)
        sequence.route = None
        if not route.sequences:
            self.routes.remove(route)
        if not sequence.made_tokens:
            self._drop_prompt(sequence)
        self._renew_cadence(now_ns)

    def next_step(self, now_ns: int) -> tuple[Batch, StartStep] | None:
        """The step that should go ahead of all on the timeline just now, if any."""
        timeline, cadence = self._timeline, self._timeline.cadence
        self.wake_ns = NEVER
        if self._stepping or cadence is None:
            return None
        if timeline.running and not timeline.running.route.worker.pausable:
            return None
        first = timeline.batches[0] if timeline.batches else None
        if first in self._prompts:
            return self._step(first, cadence, now_ns)
        workers, busy = self._decoding_workers(), self._busy_workers()
        if not workers:
            return None
        if any(worker in busy for worker in workers):
            return self._step_if_promised(busy, cadence, now_ns)
        if first is None:
            self._turn_used_ns = TURN_NS  # what comes next has the first turn
            return self._step(None, cadence, now_ns)
        if first.route.worker in workers and now_ns > self._stepped_ns:
            return self._step(None, cadence, now_ns)  # so that it has a whole gap to run in
        if now_ns + first.span(now_ns).blocking_ns >= cadence.start_by_ns:
            return self._step(None, cadence, now_ns)
        if self._has_turn(first, now_ns) and self._has_time(cadence, now_ns):
            return self._step(None, cadence, now_ns)
        turn_ns = max(self._stepped_ns + TURN_NS, now_ns + TURN_NS // 10)
        self.wake_ns = min(cadence.start_by_ns, turn_ns)
        return None

    def note_start(self, run: Batch) -> None:
        """Steps wait for a run in their own worker, so whatever pauses it delays their tokens."""
        if (cadence := self._timeline.cadence) and run.route.worker in self._decoding_workers():
            run.due_ns = min(run.due_ns, min(map(_token_due_ns, self.routes)) - cadence.step_ns)

    def advance(self, step: StartStep, picked: list[int], now_ns: int) -> None:
        """Record a step's tokens, or none if it failed. A sequence ends here if it is done."""
        self._turn_used_ns += self._stepping.pop(step.route.worker.id).ran_ns(now_ns)
        self._stepped_ns = now_ns
        self._restore_prompts()
        for sequence, count, token in zip(step.sequences, step.counts, picked, strict=False):
            if (route := sequence.route) is None:
                continue
            route.stepped_ns = now_ns
            _note_computed(sequence, route, count)
            if sequence.computed < len(sequence.tokens):
                continue
            if not sequence.made_tokens:
                self._drop_prompt(sequence)
            sequence.tokens.append(token)
            sequence.made_ns = now_ns
            if sequence.made_tokens == sequence.max_tokens or token in sequence.end_tokens:
                self.end(sequence, now_ns)
        self._renew_cadence(now_ns)

    def sideline(self, run: Batch) -> None:
        """If steps wait for this stuck run, keep prompts out of other work's way until it ends."""
        worker = run.route.worker
        if not (run.kind or any(route.decoding.worker == worker for route in self.routes)):
            return
        self._stepping[worker.id] = run
        batches = self._timeline.batches
        batches[:] = [batch for batch in batches if batch not in self._prompts]
        self._timeline.cadence = None

    def note_end(self, run: Batch, now_ns: int) -> None:
        """Go on, if this is a stuck run that steps have waited for."""
        if self._stepping.get(run.route.worker.id) is run:
            del self._stepping[run.route.worker.id]
            self._restore_prompts()
            self._renew_cadence(now_ns)

    def _step_if_promised(
        self, busy: list[Worker], cadence: Cadence, now_ns: int
    ) -> tuple[Batch, StartStep] | None:
        """While one generator waits for a run in its worker, others pause it only for a promise."""
        free = (route for route in self.routes if route.decoding.worker not in busy)
        due_ns = min((_token_due_ns(route, PLANNED_GAP) for route in free), default=NEVER)
        if due_ns < NEVER:
            start_ns = max(due_ns - cadence.step_ns, self._stepped_ns + 1)
            if now_ns >= start_ns:
                return self._step(None, cadence, now_ns)
            self.wake_ns = start_ns
        return None

    def _restore_prompts(self) -> None:
        """Only once no run is stuck, which is one that has left the timeline."""
        batches = self._timeline.batches
        if all(run in batches for run in self._stepping.values()):
            batches += [prompt for prompt in self._prompts if prompt not in batches]

    def _decoding_workers(self) -> list[Worker]:
        return [route.decoding.worker for route in self.routes if _is_decoding(route)]

    def _busy_workers(self) -> list[Worker]:
        """A worker that is timing a generator cannot be paused for a step of its own."""
        return [b.route.worker for b in self._timeline.batches if b.started_ns is not None]

    def _is_blocked(self, cadence: Cadence, now_ns: int) -> bool:
        """Whether a run that cannot be paused will go on beyond the next step's start."""
        blocking_ns = (run.span(now_ns).blocking_ns for run in self._timeline.runs)
        return any(ns and now_ns + ns > cadence.start_by_ns for ns in blocking_ns)

    def _drop_prompt(self, sequence: TokenSequence) -> None:
        [prompt] = [batch for batch, each in self._prompts.items() if each is sequence]
        del self._prompts[prompt]
        if prompt in self._timeline.batches:
            self._timeline.batches.remove(prompt)

    def _renew_cadence(self, now_ns: int) -> None:
        self._timeline.cadence = self._cadence(now_ns) if self.routes else None

    def _cadence(self, now_ns: int, new: tuple[TokenSequence, StepRoute] | None = None) -> Cadence:
        members = {route: route.sequences for route in self.routes}
        if new:
            members[new[1]] = [*new[1].sequences, new[0]]
        step_ns, gap_ns, start_by_ns = 0, NEVER, NEVER
        shortest_ns = NEVER
        for route in sorted(members, key=_TURN):
            sequences = members[route]
            size = route.profile.rows_size(len(sequences), sum([s.longest for s in sequences]))
            own_ns = route.decoding.costs.predict_ns(size)
            step_ns, shortest_ns = step_ns + own_ns, min(shortest_ns, own_ns)
            for sequence in sequences:
                if planned_ns := int(PLANNED_GAP * sequence.per_token_ns):
                    gap_ns = min(gap_ns, planned_ns)
                    if sequence.made_tokens:
                        start_by_ns = min(start_by_ns, sequence.made_ns + planned_ns - step_ns)
        # If the machine has slowed down since they were admitted, there is still a little slack.
        slack_ns = max(gap_ns - step_ns, int(min(gap_ns, step_ns) * (1 - STEPS_SHARE)), 1)
        if gap_ns < step_ns:
            start_by_ns = max(start_by_ns, self._stepped_ns + slack_ns)
        chunk_ns = self._chunk_ns
        if new:  # only now may it change, since the promises made rest on it
            chunk_ns = min(self._longest_chunk_ns(route, step_ns, now_ns) for route in members)
        return Cadence(step_ns, slack_ns, start_by_ns, chunk_ns, gap_ns, step_ns - shortest_ns)

    def _longest_chunk_ns(self, route: StepRoute, step_ns: int, now_ns: int) -> int:
        largest = route.profile.chunk_size(0, route.most_chunk_tokens)
        chunk_ns = min(PIECE_NS, route.prefilling.costs.predict_ns(largest or 1))
        if route.decoding.worker.pausable:
            return chunk_ns
        return min(chunk_ns, max(step_ns, self._demand.longest_batch_ns(now_ns)))

    def _place(
        self, prompt: Batch, sequence: TokenSequence, route: StepRoute, new: Cadence, now_ns: int
    ) -> Unpromised | None:
        """Put the prompt on the timeline, if all promises hold with it and its later steps."""
        timeline = self._timeline
        spans = timeline.spans(now_ns)
        if new.step_ns > STEPS_SHARE * new.gap_ns:
            is_own = int(PLANNED_GAP * sequence.per_token_ns) == new.gap_ns
            return self._refuse("per_token" if is_own else "others", route, new.step_ns)
        if any(span.blocking_ns > new.slack_ns for span in spans if span.due_ns > now_ns):
            return self._refuse("per_token", route, max(span.blocking_ns for span in spans))
        if route not in self.routes and self._is_blocked(new, now_ns):
            return self._refuse("others", route, new.step_ns)
        before_ns = timeline.finishes_ns(spans, now_ns)
        allowed_ns = sequence.first_token_ns or PATIENCE_NS
        usable = 1 - max(MARGIN, self._demand.reserve(allowed_ns, now_ns))
        behind_steps = (i + 1 for i, span in enumerate(spans) if span.kind is Kind.STEP)
        places = [max([timeline.position(prompt.route, prompt.due_ns), *behind_steps])]
        if not sequence.first_token_ns:
            places.append(len(spans))
        for index in places:
            planned = [*spans[:index], prompt.span(now_ns), *spans[index:]]
            after_ns = list(new.finishes_ns(planned, now_ns))
            finish_ns = after_ns.pop(index)
            # Work without a deadline is kept from being passed for ever, not from being slowed.
            protected = [
                span if i >= index or batch.is_promised else replace(span, due_ns=NEVER)
                for i, (span, batch) in enumerate(zip(spans, timeline.batches, strict=True))
            ]
            shortage: Shortage = "others"
            if sequence.first_token_ns and finish_ns - now_ns > (prompt.due_ns - now_ns) * usable:
                shortage = "first_token"
            elif not (
                makes_late(protected, before_ns, after_ns, now_ns, usable)
                or self._takes_reserved(spans, prompt.span(now_ns), new, now_ns)
            ):
                if not sequence.first_token_ns and index:
                    prompt.due_ns = max(prompt.due_ns, now_ns + STRETCH * (finish_ns - now_ns))
                timeline.batches.insert(index, prompt)
                return None
        return self._refuse(shortage, route, finish_ns - sequence.arrived_ns)

    def _takes_reserved(self, spans: list[Span], prompt: Span, new: Cadence, now_ns: int) -> bool:
        """Whether a generation would leave too little for pipelines' steps that are to come."""
        timeline = self._timeline
        if not timeline.reserved.claims:
            return False
        before, after = (timeline.reserved.among(each) for each in (spans, [*spans, prompt]))
        finishes_ns = zip(after, new.finishes_ns(after, now_ns), strict=True)
        after_ns = [ns for span, ns in finishes_ns if span is not prompt]
        return makes_late(before, timeline.finishes_ns(before, now_ns), after_ns, now_ns, 1)

    def _refuse(self, shortage: Shortage, route: StepRoute, predicted_ns: int = 0) -> Unpromised:
        """Its time to retry is when the first of the sequences under way is sure to have ended."""
        cadence = self._timeline.cadence
        left = [s.max_tokens - s.made_tokens for each in self.routes for s in each.sequences]
        wait_ns = min(left) * cadence.step_ns if cadence else predicted_ns
        if shortage == "first_token":
            wait_ns = min(wait_ns, predicted_ns // 2)
        return Unpromised(shortage, 0, predicted_ns, max(wait_ns, route.profile.ns_by_rows[1]))

    def _has_turn(self, first: Batch, now_ns: int) -> bool:
        waited_ns = now_ns - self._stepped_ns
        if first.route.worker.mode == "latency":
            return waited_ns > PATIENCE_NS
        if waited_ns >= TURN_NS:
            self._turn_used_ns = 0
        return self._turn_used_ns < TURN_NS

    def _has_time(self, cadence: Cadence, now_ns: int) -> bool:
        """Whether a step that is not due would make nothing late."""
        spans = self._timeline.spans(now_ns)
        step = Span(Kind.STEP, cadence.step_ns, NEVER)
        before_ns = list(cadence.finishes_ns(spans, now_ns))
        _, *after_ns = cadence.finishes_ns([step, *spans], now_ns)
        return not makes_late(spans, before_ns, after_ns, now_ns, 1 - MARGIN / 2)

    def _step(self, prompt: Batch | None, cadence: Cadence, now_ns: int) -> tuple[Batch, StartStep]:
        sequence = self._prompts[prompt] if prompt else None
        own, busy = sequence and sequence.route, self._busy_workers()
        ready = (r for r in self.routes if _is_decoding(r) or r is own)
        route = min((r for r in ready if r.decoding.worker not in busy), key=_TURN)
        rows = [each for each in route.sequences if each.made_tokens]
        counts = [1] * len(rows)
        size = route.profile.rows_size(len(rows), sum([each.computed for each in rows]))
        due_ns = min(map(_token_due_ns, self.routes))
        if prompt and sequence and sequence.route is route:
            room_ns = min(cadence.chunk_ns, cadence.start_by_ns - now_ns)
            chunks = Chunks(route, size, room_ns, due_ns)
            chunks.add_first(prompt, sequence)
            for behind in self._timeline.batches[1:]:
                other = self._prompts.get(behind)
                if not (other and chunks.add_whole(behind, other, now_ns)):
                    break
            rows += chunks.counts
            counts += chunks.counts.values()
            way, size, due_ns = route.prefilling, size + chunks.size, chunks.due_ns
        else:
            way = route.decoding
        request = _request(rows, way, route, size)
        due_ns = min(due_ns, now_ns + PATIENCE_NS + STRETCH * size * UNIT_NS)
        batch = Batch(way, Ticket(request, due_ns, False), False, Kind.STEP)
        self._stepping[way.worker.id] = batch
        return batch, StartStep(way, rows, counts)


def _token_due_ns(route: StepRoute, share_of_gap: float = 1) -> int:
    promised = (s for s in route.sequences if s.per_token_ns and s.made_tokens)
    return min([s.made_ns + int(share_of_gap * s.per_token_ns) for s in promised], default=NEVER)


def _is_decoding(route: StepRoute) -> bool:
    return any(sequence.made_tokens for sequence in route.sequences)


def _request(rows: list[TokenSequence], way: Route, route: StepRoute, size: int) -> Request:
    return Request(
        id=rows[0].id,
        model=rows[0].model,
        routes=(way, route.prefilling if way is route.decoding else route.decoding),
        rows=len(rows),
        alone=True,
        callers=[sequence.caller for sequence in rows],
        tokens=max(1, size),
    )


def _prompt_batch(sequence: TokenSequence, route: StepRoute, now_ns: int) -> Batch:
    size = prompt_size(sequence, route, sequence.computed)
    due_ns = sequence.arrived_ns + sequence.first_token_ns
    if not sequence.first_token_ns:
        due_ns = now_ns + PATIENCE_NS + STRETCH * route.prefilling.costs.predict_ns(size or 1)
    request = _request([sequence], route.prefilling, route, size)
    request = replace(request, deadline_ns=due_ns if sequence.first_token_ns else None)
    return Batch(route.prefilling, Ticket(request, due_ns, False), False, Kind.PROMPT)


def _note_computed(sequence: TokenSequence, route: StepRoute, count: int) -> None:
    cache = route.cache
    full = sequence.computed // cache.block_tokens
    sequence.computed += count
    for index in range(full, sequence.computed // cache.block_tokens):
        cache.name_blocks(sequence.names, sequence.owner, sequence.tokens)
        cache.publish(sequence.blocks[index], sequence.names[index])


def _too_tight(sequence: TokenSequence, route: StepRoute) -> Unpromised | None:
    """The refusal of a promise that an idle server at its best pace could not make."""
    profile = route.profile
    step_ns = route.decoding.costs.fastest_ns(profile.rows_size(1, sequence.longest))
    gap_ns = int(step_ns / (PLANNED_GAP * STEPS_SHARE)) + 1000
    if 0 < sequence.per_token_ns < gap_ns:
        return Unpromised("per_token", gap_ns)
    prompt_ns = route.prefilling.costs.fastest_ns(
        prompt_size(sequence, route, sequence.computed) or 1
    )
    first_ns = int((prompt_ns + step_ns * (1 + prompt_ns // PIECE_NS)) / (1 - MARGIN))
    if 0 < sequence.first_token_ns < first_ns:
        return Unpromised("first_token", first_ns)
    return None


def _lack_of_room(sequence: TokenSequence, route: StepRoute, free_blocks: int) -> Shortage | None:
    """No caller's further sequences may fill a generator, so that another's first gets in."""
    own = [each for each in route.sequences if each.caller == sequence.caller]
    if free_blocks < 0 or sum(len(each.blocks) for each in own) > HELD_PER_FREE * free_blocks:
        return "cache"
    free_rows = route.most_sequences - len(route.sequences) - 1
    return "streams" if free_rows < 0 or len(own) > HELD_PER_FREE * free_rows else None
