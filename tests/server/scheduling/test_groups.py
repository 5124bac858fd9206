"""Groups of ranks, beside the workers of the devices that they hold."""

import random
from dataclasses import replace
from itertools import accumulate
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duolane.server.scheduling import simulator
from duolane.server.scheduling.messages import Request, Start, Worker
from duolane.server.scheduling.scheduler import Scheduler
from duolane.server.scheduling.sequences import StartStep
from duolane.server.scheduling.simulator import simulate
from tests.server.scheduling.scenes import (
    FLAT,
    MS,
    STEEP,
    LanguageModel,
    Model,
    merged,
    of,
    on_time,
)
from tests.server.scheduling.test_generations import is_kept


class Machine:
    """Three devices, a group on the first two, and a group on all."""

    def __init__(self, pausable=True):
        self.lanes, self.steps = {}, {}
        for number, name in enumerate(("a", "b", "c", "a+b", "a+b+c")):
            held = tuple(name.split("+")) if "+" in name else ()
            latency = Worker(10 * number + (not held), "latency", name, False, held)
            self.lanes[name] = latency, Worker(10 * number, "throughput", name, pausable, held)
            self.steps[name] = Worker(10 * number + 2, "throughput", name, pausable, held)
        self.workers = [*sum(self.lanes.values(), ()), *self.steps.values()]

    def model(self, *names, **costs):
        model = Model([worker for name in names for worker in self.lanes[name]], **costs)
        model.routes[:] = [replace(route, is_divisible=True) for route in model.routes]
        return model

    def play(self, *streams, run_time=simulator.as_profiled):
        """Fails if two workers ever run on one device, or one worker runs twice at once."""

        class Checked(simulator._World):
            def _poll(self, now_ns):
                super()._poll(now_ns)
                running = [w for w, run in self._runs.items() if run.ends_ns != simulator.NEVER]
                held = [device for w in running for device in w.devices or (w.device,)]
                assert len(held) == len({*held})

            def _apply(self, action, now_ns):
                if isinstance(action, Start | StartStep):
                    assert action.route.worker.id not in {worker.id for worker in self._runs}
                super()._apply(action, now_ns)

        with patch.object(simulator, "_World", Checked):
            return simulate(self.workers, merged(*streams), run_time)


def test_a_group_waits_for_all_its_devices_and_then_holds_them_all():
    machine = Machine(pausable=False)
    arrivals = [
        machine.model("a", throughput={1: 10}).at(0),
        machine.model("b", throughput={1: 30}).at(0),
        machine.model("a+b", throughput={1: 20}).at(1, mode="throughput"),
        machine.model("a", throughput={1: 25}).at(40),
        machine.model("c", throughput={1: 5}).at(40),
    ]
    ended = [each.ended_ns // MS for each in of(machine.play(arrivals), arrivals)]
    assert ended == [10, 30, 50, 75, 45]


def test_a_tight_request_on_one_device_pauses_the_whole_group():
    machine = Machine()
    arrivals = [machine.model("a+b", throughput={1: 90}).at(0), machine.model("b").at(10, 20)]
    group, tight = of(machine.play(arrivals), arrivals)
    assert tight.on_time and (group.paused_ns, group.ended_ns) == (13 * MS, 103 * MS)


def test_a_tight_request_to_a_group_pauses_every_device():
    machine = Machine()
    arrivals = [machine.model(name, throughput={1: 90}).at(0) for name in "abc"]
    arrivals.append(machine.model("a+b").at(10, 20))
    *others, tight = of(machine.play(arrivals), arrivals)
    assert tight.on_time and [each.paused_ns // MS for each in others] == [13, 13, 0]


def test_replicas_still_run_side_by_side_while_a_group_has_work():
    machine = Machine()
    replicated, sharded = machine.model("a", "b", throughput={1: 20}), machine.model("a+b")
    load = replicated.poisson(gap=14, until=10_000, deadline=800)  # 1.4 devices' worth
    rare = sharded.poisson(gap=400, until=10_000, deadline=800)
    outcomes = machine.play(load, rare)
    assert on_time(outcomes, load) > 0.98 and on_time(outcomes, rare) > 0.95


def test_long_requests_run_in_pieces_side_by_side_while_a_group_has_work():
    machine = Machine()
    replicated = machine.model("a", "b")
    long = [replicated.at(ms, 10_000, rows=20, mode="throughput") for ms in (100, 101)]
    outcomes = machine.play([machine.model("a+b").at(0)], long)
    assert [each.ended_ns // MS for each in of(outcomes, long)] == [500, 501]


def test_a_flood_on_its_devices_does_not_shut_a_group_out():
    machine = Machine()
    flood = machine.model("a", "b", throughput={1: 20}).poisson(gap=3, until=8000, deadline=400)
    rare = machine.model("a+b").poisson(gap=200, until=8000, deadline=400)
    assert on_time(machine.play(flood, rare), rare) > 0.8


def test_devices_are_planned_apart_again_once_the_group_is_done():
    machine = Machine()
    late = [machine.model(name).at(5000, 15) for name in "ab"]  # 13 ms each
    assert on_time(machine.play([machine.model("a+b").at(0)], late), late) == 1


@pytest.mark.parametrize(("generates", "answers"), [("a+b", "ab"), ("a", ["a+b"])])
def test_a_generation_keeps_its_pace_beside_work_that_shares_a_device(generates, answers):
    machine = Machine()
    stream = LanguageModel(machine.steps[generates]).at(0, tokens=200, gap=40)
    requests = machine.model(*answers).poisson(gap=60, until=2000, deadline=500)
    outcomes = machine.play([stream], requests)
    assert is_kept(stream[1]) and on_time(outcomes, requests) > 0.9


def test_a_group_is_refused_while_it_would_slow_streams_that_run_side_by_side():
    machine = Machine()
    streams = [LanguageModel(machine.steps[name]).at(0, tokens=50, gap=20) for name in "ab"]
    requests = [machine.model("a+b").at(ms) for ms in (200, 2000)]
    outcomes = of(machine.play(streams, requests), requests)
    assert [each.ending for each in outcomes] == ["overloaded", "answered"]
    assert all(is_kept(stream) for _, stream in streams)


@st.composite
def scenes(draw):
    machine, dice = Machine(draw(st.booleans())), random.Random(draw(st.integers(0, 1000)))
    pick, places = dice.choice, (["a"], ["a", "b", "c"], ["a+b"], ["a+b+c"])
    models = [
        machine.model(*p, latency=pick([2, 13]), throughput=pick([FLAT, STEEP])) for p in places
    ]
    languages = [LanguageModel(machine.steps[name], 256) for name in ("a", "b", "a+b")]
    share, gap = draw(st.sampled_from([0, 0.1, 0.5])), draw(st.sampled_from([3, 40, 400]))
    arrivals = []
    for ms in accumulate(dice.expovariate(1 / gap) for _ in range(50)):
        if dice.random() < share:
            promises = pick([0, 200, 1000, 4000]), pick([0, 30, 60, 200])
            arrivals.append(pick(languages).at(ms, pick([1, 100, 700]), pick([1, 40]), *promises))
        else:
            arrivals.append(pick(models).at(ms, pick([None, 45, 100, 800]), rows=pick([1, 1, 5])))
    return machine, languages, arrivals


@settings(max_examples=60)
@given(scenes())
def test_with_exact_costs_no_promise_is_broken(scene):
    machine, _, arrivals = scene
    for outcome in machine.play(arrivals):
        assert outcome.on_time or outcome.ending in ("overloaded", "too_tight")
    for _, each in arrivals:
        assert isinstance(each, Request) or each.refusal or is_kept(each)


@settings(max_examples=40)
@given(scenes(), st.integers(0, 1000))
def test_everything_ends_however_wrong_the_costs(scene, seed):
    (machine, languages, arrivals), dice = scene, random.Random(seed)

    def run_time(route, size, now_ns):
        return 1 + int(route.costs.profiled_ns(size) * dice.lognormvariate(0.5, 1))

    outcomes = machine.play(arrivals, run_time=run_time)
    assert len(outcomes) == sum(isinstance(each, Request) for _, each in arrivals)
    assert not any(language.route.cache.held_blocks for language in languages)


@pytest.mark.parametrize("timed", ["a", "a+b"])
def test_another_workers_steps_do_not_starve_a_run_that_a_generator_waits_for(timed):
    machine = Machine()
    streams = [LanguageModel(machine.steps[n]).at(0, tokens=300, gap=100) for n in ("a", "a+b")]
    probe = Model([machine.steps[timed]], throughput={1: 68}).at(200, alone=True, is_probe=True)
    [outcome] = simulate(machine.workers, merged(streams, [probe]))
    assert outcome.ended_ns < 400 * MS and all(is_kept(generated) for _, generated in streams)


@pytest.mark.parametrize("arrival_ms", [0, 470])
def test_a_timing_in_one_worker_leaves_anothers_promised_gaps_alone(arrival_ms):
    machine = Machine()
    unpromised = LanguageModel(machine.steps["a"]).at(0, tokens=300)
    promised = LanguageModel(machine.steps["a+b"]).at(arrival_ms, prompt=4, tokens=100, gap=60)
    probe = Model([machine.steps["a"]], throughput={1: 200}).at(400, alone=True, is_probe=True)
    [outcome] = simulate(machine.workers, merged([unpromised], [promised], [probe]))
    assert outcome.ending == "answered" and is_kept(promised[1])


@pytest.mark.parametrize("is_timing", [False, True])
def test_a_stuck_workers_prompt_waits_for_it_though_anothers_step_ends(is_timing):
    machine = Machine()
    scheduler, stuck, other = Scheduler(machine.workers), machine.steps["a"], machine.steps["b"]

    def admit(worker, ms, **lengths):
        model = LanguageModel(worker)
        assert scheduler.admit(model.at(ms, **lengths)[1].sequence, [model.route], ms * MS) is None
        return scheduler.poll(ms * MS)

    if is_timing:
        scheduler.submit(Model([stuck]).at(0, alone=True, is_probe=True)[1], 0)
        scheduler.poll(0)
    admit(stuck, 0, prompt=700)
    [step] = admit(other, 3000, prompt=4, tokens=1)
    scheduler.submit(joining := machine.model("a+b").at(3000)[1], 3000 * MS)
    scheduler.cancel(joining.id)
    scheduler.sideline(stuck, 3000 * MS)
    scheduler.advance(step, [1], 3014 * MS)
    scheduler.finish(other, None, 3014 * MS)
    assert scheduler.poll(3014 * MS) == scheduler.poll(4500 * MS) == []
