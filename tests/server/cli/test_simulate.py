import json
import subprocess

import pytest

from tests.live import DUOLANE

CPU = {"latency": {"ms": 10}, "throughput": {"ms_by_batch": {"1": 20, "4": 80}}}
GPU = {
    "latency": {"ms": 3, "hardware": "gpu"},
    "throughput": {"ms_by_batch": {"1": 4, "32": 12}, "hardware": "gpu"},
}


@pytest.fixture
def simulate(tmp_path):
    def run(profile, *flags):
        (tmp_path / "p.json").write_text(json.dumps(profile), encoding="utf-8-sig")
        command = [DUOLANE, "simulate", tmp_path / "p.json", "--seconds", "5", "--json", "-"]
        return subprocess.run([*command, *flags], capture_output=True, text=True)

    return run


def test_it_finds_how_many_devices_a_rate_needs_and_says_that_it_is_simulated(simulate):
    flags = ("--rate", "350", "--deadline", "200")
    found = simulate({"lanes": CPU}, *flags)
    result = json.loads(found.stdout)
    assert result["simulated"] and "Simulated" in found.stderr
    assert result["devices"] == 4  # one serves at most 100 a second
    fewer = json.loads(simulate({"lanes": CPU}, *flags, "--devices", "3").stdout)
    assert fewer["report"]["total"]["on_time_share"] < 0.95


def test_batching_on_a_gpu_shows_in_its_capacity(simulate):
    capacity = json.loads(simulate({"lanes": GPU}, "--deadline", "100").stdout)["capacity"]
    assert 0.8 < capacity["held"]["rate"] / (32 / 0.012) < 1.1


def test_a_servers_description_is_a_profile(simulate, classifier):
    result = json.loads(simulate(classifier, "--rate", "2", "--deadline", "none").stdout)
    assert result["devices"] == 1


def test_a_bad_profile_is_explained(simulate):
    failed = simulate({"lanes": CPU | {"latency": {"ms": -1}}})
    assert failed.returncode == 1 and "$.lanes.latency.ms" in failed.stderr


def test_a_language_model_needs_more_devices_for_a_tighter_promise(simulate):
    profile = {"generation": {"ms_by_streams": {"1": 10, "8": 40}, "ms_per_prompt_token": 0.2}}
    loose, tight = (
        json.loads(simulate(profile, "--rate", "6", "--per-token-ms", ms).stdout)
        for ms in ("200", "22")
    )
    assert loose["devices"] < tight["devices"]
    assert tight["report"]["total"]["longest_gap_ms"]["p95"] <= 22
