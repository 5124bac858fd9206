import random
from itertools import accumulate, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duolane.server.scheduling.crops import ONE, Caution
from duolane.server.scheduling.messages import Request, Worker
from duolane.server.scheduling.pipelines import Stage
from duolane.server.scheduling.scheduler import Scheduler
from duolane.server.scheduling.simulator import simulate
from tests.server.scheduling.scenes import (
    FLAT,
    MS,
    SHARED_CPU,
    SHARED_GPU,
    STEEP,
    LanguageModel,
    Model,
    merged,
    of,
    on_time,
)

STEPS = Worker(9, "throughput", "cpu", pausable=True)
GPU_STEPS = Worker(9, "throughput", "gpu")
CPU = (*SHARED_CPU, STEPS)


def play(*arrivals, workers=CPU):
    simulate(workers, merged(arrivals))
    return [generated for _, generated in arrivals]


def longest_gap_ns(generated):
    return max((b - a for a, b in pairwise(generated.tokens_ns)), default=0)


def is_kept(generated):
    sequence, tokens_ns = generated.sequence, generated.tokens_ns
    first_ns = tokens_ns[0] - sequence.arrived_ns
    return (
        len(tokens_ns) == sequence.max_tokens
        and first_ns <= (sequence.first_token_ns or first_ns)
        and longest_gap_ns(generated) <= (sequence.per_token_ns or longest_gap_ns(generated))
    )


def test_alone_a_generation_goes_as_fast_as_it_can_whatever_it_was_promised():
    [alone] = play(LanguageModel(STEPS).at(0, first=5000, gap=500))
    assert alone.tokens_ns[0] < 51 * MS and longest_gap_ns(alone) < 10.1 * MS


@pytest.mark.parametrize(("deadline", "is_admitted"), [(220, False), (2000, True)])
def test_a_generation_leaves_the_time_of_a_pipelines_steps_to_come(deadline, is_admitted):
    scheduler, model = Scheduler(CPU), Model(SHARED_CPU, 100, {1: 100})
    stages = [Stage(model.routes, ONE), Stage(model.routes, ONE, [0])]
    scheduler.pipelines.admit(model.at(0, deadline)[1], stages, 0, Caution.HOPEFUL)
    _, generated = LanguageModel(STEPS).at(0, first=100, gap=40)
    assert (scheduler.admit(generated.sequence, generated.routes, 0) is None) == is_admitted


def test_streams_join_and_leave_a_batch_at_any_step():
    model = LanguageModel(STEPS)
    long, short = play(model.at(0, tokens=50), model.at(200, tokens=5))
    assert set(short.tokens_ns) < set(long.tokens_ns[1:-1])


def test_a_long_prompt_goes_in_chunks_between_the_tokens_of_others():
    model = LanguageModel(STEPS)
    talking, long = play(model.at(0, tokens=200, gap=40), model.at(100, prompt=2000))
    assert is_kept(talking) and is_kept(long)
    assert sum(100 * MS < ns < long.tokens_ns[0] for ns in talking.tokens_ns) > 50


def test_a_short_prompt_passes_a_long_one():
    model = LanguageModel(STEPS)
    _, short = play(model.at(0, prompt=5000), model.at(10))
    assert short.tokens_ns[0] < 200 * MS


def test_short_prompts_share_a_step_but_a_prefix_that_they_share_is_computed_once():
    model = LanguageModel(STEPS)
    prompts = [1] * 20, [2] * 20, [3] * 20, [3] * 21
    _, *together, twin = play(model.at(0), *(model.at(1, prompt) for prompt in prompts))
    assert len({each.tokens_ns[0] for each in together}) == 1
    assert twin.sequence.cached_tokens == 16


def test_prompts_that_end_in_the_step_under_way_are_planned_no_further_step():
    model, vision = LanguageModel(GPU_STEPS), Model(SHARED_GPU, 20, {1: 20})
    prompts = [model.at(0, 10, 1), *(model.at(1, 2, 1, first=110) for _ in range(3))]
    requests = [vision.at(ms, 100, mode="latency") for ms in (21, 22)]
    outcomes = simulate((*SHARED_GPU, GPU_STEPS), merged(prompts, requests))
    assert on_time(outcomes, requests) == 1 and all(is_kept(each) for _, each in prompts)


def test_a_prompt_keeps_its_promise_while_the_one_ahead_has_its_last_step():
    model, vision = LanguageModel(GPU_STEPS), Model(SHARED_GPU, 20, {1: 20})
    prompts = [model.at(1, 10, 1, first=50), model.at(1, 20, 1, first=82)]
    requests = [vision.at(0), *(vision.at(ms, 40, mode="latency") for ms in (39, 39.5))]
    simulate((*SHARED_GPU, GPU_STEPS), merged(prompts, requests))
    assert all(is_kept(each) for _, each in prompts)


@pytest.mark.parametrize(("promise", "shortage"), [("first", "first_token"), ("gap", "per_token")])
def test_what_an_idle_server_cannot_keep_is_refused_with_an_offer_that_it_takes(promise, shortage):
    [refused] = play(LanguageModel(STEPS).at(0, prompt=300, **{promise: 9}))
    assert refused.refusal.shortage == shortage
    offer = refused.refusal.fastest_ns // MS + 1
    assert is_kept(*play(LanguageModel(STEPS).at(0, prompt=300, **{promise: offer})))


def test_a_stream_that_would_slow_a_promised_one_is_refused_for_now():
    model = LanguageModel(STEPS)
    promised, *others = play(model.at(0, tokens=100, gap=20), *(model.at(60) for _ in range(5)))
    assert is_kept(promised) and others[0].refusal is None
    refusal = others[-1].refusal
    assert (refusal.shortage, refusal.fastest_ns) == ("others", 0) and refusal.retry_after_ns


def test_a_generation_is_refused_unless_its_whole_answer_fits_in_the_cache():
    model = LanguageModel(STEPS, blocks=10)
    first, second, later = play(*(model.at(ms, prompt=16, tokens=80) for ms in (0, 1, 5000)))
    assert second.refusal.shortage == "cache" and is_kept(first) and is_kept(later)
    assert model.route.cache.held_blocks == 0


def test_one_caller_leaves_room_for_another():
    model = LanguageModel(STEPS, blocks=100)
    *flood, other = play(*(model.at(0, caller="flood") for _ in range(40)), model.at(1))
    assert flood[-1].refusal.shortage == "cache" and is_kept(other)


@pytest.mark.parametrize("second_ms", [0, 5000])
def test_a_prefix_is_computed_once_but_never_shared_between_owners(second_ms):
    model, prefix = LanguageModel(STEPS), range(1000, 1320)
    _, same, stranger = play(
        model.at(0, [*prefix, 1], owner="a"),
        model.at(second_ms, [*prefix, 2], owner="a"),
        model.at(second_ms, [*prefix, 2], owner="b"),
    )
    assert (same.sequence.cached_tokens, stranger.sequence.cached_tokens) == (320, 0)


def test_a_stream_that_ends_early_frees_its_blocks_even_within_a_step():
    model, scheduler = LanguageModel(STEPS), Scheduler(CPU)
    sequence = model.at(0, prompt=1000)[1].sequence
    assert scheduler.admit(sequence, [model.route], 0) is None
    [step] = scheduler.poll(0)
    scheduler.end(sequence, 1)
    assert model.route.cache.held_blocks == 0
    scheduler.advance(step, [0], 2)
    scheduler.finish(STEPS, 2, 2)
    assert scheduler.poll(2) == [] and scheduler.is_idle


def test_a_stuck_step_leaves_the_device_to_other_models():
    model, scheduler = LanguageModel(STEPS), Scheduler(CPU)
    scheduler.admit(model.at(0, prompt=1000)[1].sequence, [model.route], 0)
    [step] = scheduler.poll(0)
    scheduler.sideline(STEPS, now_ns := 3000 * MS)
    scheduler.submit(request := Model(SHARED_CPU).at(3000)[1], now_ns)
    [start] = scheduler.poll(now_ns)
    assert start.requests == [request.id]
    scheduler.finish(start.route.worker, MS, now_ns)
    scheduler.advance(step, [0], now_ns)
    scheduler.finish(STEPS, None, now_ns)
    assert scheduler.poll(now_ns)[0].sequences == step.sequences


@pytest.mark.parametrize("leaving", [0, 1, 2])
def test_no_step_goes_to_a_worker_that_is_stuck_in_a_timing(leaving):
    model, scheduler = LanguageModel(STEPS), Scheduler(CPU)
    scheduler.submit(Model([STEPS]).at(0, alone=True, is_probe=True)[1], 0)
    scheduler.poll(0)
    sequences = [model.at(0)[1].sequence for _ in range(2)]
    for sequence in sequences:
        assert scheduler.admit(sequence, [model.route], 0) is None
    scheduler.sideline(STEPS, now_ns := 3000 * MS)
    for sequence in sequences[:leaving]:
        scheduler.end(sequence, now_ns)
    scheduler.submit(request := Model(SHARED_CPU).at(3000)[1], now_ns)
    [start] = scheduler.poll(now_ns)
    assert start.requests == [request.id]
    scheduler.finish(start.route.worker, MS, now_ns)
    assert scheduler.poll(now_ns) == []
    scheduler.finish(STEPS, None, now_ns)
    stepped = [sequence for step in scheduler.poll(now_ns) for sequence in step.sequences]
    assert stepped[:1] == sequences[leaving:][:1] and scheduler.is_idle == (leaving == 2)


@pytest.mark.parametrize("gap", [0, 100])
def test_tight_requests_are_on_time_beside_eight_streams(gap):
    model, vision = LanguageModel(STEPS), Model(SHARED_CPU, latency=10)
    streams = [model.at(0, tokens=400, gap=gap) for _ in range(8)]
    tight = vision.poisson(gap=80, until=10_000, deadline=60)
    assert on_time(simulate(CPU, merged(streams, tight)), tight) > 0.98
    assert all(is_kept(generated) for _, generated in streams)


def test_steps_pause_a_long_batch_and_share_the_device_with_it():
    model, slow = LanguageModel(STEPS), Model(SHARED_CPU, 2000, {1: 2000})
    stream, batch = model.at(10, tokens=1000), slow.at(0)
    [outcome] = of(simulate(CPU, merged([stream, batch])), [batch])
    assert longest_gap_ns(stream[1]) < 70 * MS and 3500 * MS < outcome.ended_ns < 4500 * MS


@pytest.mark.parametrize("probe_ms", [0, 100, 103])
def test_a_run_in_the_generators_own_worker_is_never_paused_for_a_step(probe_ms):
    stream = LanguageModel(STEPS).at(1, tokens=60, gap=60)
    timed = Model([STEPS], throughput={1: 30})
    probes = [timed.at(probe_ms + ms, alone=True, is_probe=True) for ms in range(0, 400, 37)]
    outcomes = simulate(CPU, merged([stream], probes))
    assert {outcome.ending for outcome in outcomes} == {"answered"} and is_kept(stream[1])


@pytest.mark.parametrize("kind", ["batch", "tight"])
def test_nothing_pauses_a_run_in_the_generators_own_worker_beyond_a_promised_gap(kind):
    stream = LanguageModel(STEPS).at(0, tokens=100, gap=60)
    probe = Model([STEPS], throughput={1: 20}).at(100, alone=True, is_probe=True)
    others = {
        "batch": [Model(SHARED_CPU, 500, {1: 500}).at(115, 900, mode="throughput")],
        "tight": [Model(SHARED_CPU).at(ms, 40) for ms in range(115, 245, 13)],
    }[kind]
    outcomes = of(simulate(CPU, merged([stream, probe], others)), others)
    assert is_kept(stream[1]) and outcomes[0].on_time
    assert all(outcome.on_time or outcome.ending == "overloaded" for outcome in outcomes)


def test_a_run_that_cannot_be_paused_is_refused_if_it_is_longer_than_a_promised_gap():
    model, slow = LanguageModel(STEPS), Model(SHARED_CPU, 200, {1: 200})
    stream = model.at(0, tokens=100, gap=50)
    requests = [slow.at(100, mode="latency", run_late=True), slow.at(100)]
    outcomes = of(simulate(CPU, merged([stream], requests)), requests)
    assert [outcome.ending for outcome in outcomes] == ["overloaded", "answered"]
    assert is_kept(stream[1])


@st.composite
def scenes(draw):
    lanes, steps = draw(st.sampled_from([(SHARED_CPU, STEPS), (SHARED_GPU, GPU_STEPS)]))
    languages = [LanguageModel(steps, 256) for _ in range(draw(st.sampled_from([1, 1, 2])))]
    model = Model(lanes, draw(st.sampled_from([2, 13])), draw(st.sampled_from([FLAT, STEEP])))
    dice, share = random.Random(draw(st.integers(0, 1000))), draw(st.sampled_from([0.1, 0.5, 1]))
    gap, pick, arrivals = draw(st.sampled_from([5, 40, 200])), dice.choice, []
    for ms in accumulate(dice.expovariate(1 / gap) for _ in range(40)):
        if dice.random() < share:
            prompt = [dice.randrange(3)] * pick([1, 20, 100, 700])
            promises = pick([0, 200, 1000, 4000]), pick([0, 30, 60, 200])
            arrivals.append(pick(languages).at(ms, prompt, pick([1, 10, 40]), *promises))
        else:
            arrivals.append(model.at(ms, pick([None, 45, 100, 800]), rows=pick([1, 1, 5])))
    return (*lanes, steps), languages, arrivals


@settings(max_examples=60)
@given(scenes())
def test_with_exact_costs_no_promise_is_broken(scene):
    workers, _, arrivals = scene
    for outcome in simulate(workers, arrivals):
        assert outcome.on_time or outcome.ending in ("overloaded", "too_tight")
    for _, each in arrivals:
        assert isinstance(each, Request) or each.refusal or is_kept(each)


@settings(max_examples=40)
@given(scenes(), st.integers(0, 1000))
def test_everything_ends_and_frees_its_blocks_however_wrong_the_costs(scene, seed):
    workers, languages, arrivals = scene
    dice = random.Random(seed)

    def run_time(route, size, now_ns):
        return 1 + int(route.costs.profiled_ns(size) * dice.lognormvariate(0.5, 1))

    outcomes = simulate(workers, arrivals, run_time)
    generations = [each for _, each in arrivals if not isinstance(each, Request)]
    assert len(outcomes) + len(generations) == len(arrivals)
    assert all(g.refusal or len(g.tokens_ns) == g.sequence.max_tokens for g in generations)
    assert not any(language.route.cache.held_blocks for language in languages)
