import os
import subprocess

from duolane.backends.opencl import cache


def write(path, content=b"", age_s=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    for each in (path, path.parent):
        os.utime(each, (0, 1000 - age_s))


def names(folder):
    return sorted(path.stem for path in folder.iterdir())


def test_trimming_keeps_the_newest_programs_that_fit_and_all_tuning(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "PROGRAMS_BYTES", 250)
    for age in range(3):
        for name in (f"programs/{age}", f"tuning/{age}.json"):
            write(tmp_path / name, bytes(100), age)
    cache.trim(tmp_path)
    assert names(tmp_path / "programs") == ["0", "1"]
    assert names(tmp_path / "tuning") == ["0", "1", "2"]


def test_pocl_keeps_what_running_processes_have_of_stored_plans_and_their_newest(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(cache, "SPARE_ENTRIES", 1)
    with subprocess.Popen(["true"]) as ended:
        write(tmp_path / f"pocl/{ended.pid}-0/AB/OLDEST/program.bc")
    for age, name in enumerate(("NEWEST", "DELETED", "OLDEST")):
        write(tmp_path / cache.POCL / f"AB/{name}/program.bc", age_s=age)
    write(tmp_path / "models/m/job/plan/program.bin", b"poclbin\0\1\2AB/OLDEST\0")
    cache.trim(tmp_path)
    assert list((tmp_path / "pocl").iterdir()) == [tmp_path / cache.POCL]
    assert names(tmp_path / cache.POCL / "AB") == ["NEWEST", "OLDEST"]


def test_findings_that_have_lost_their_checksum_are_not_used():
    findings = {"layer": cache.Finding("a", frozenset("ab"))}
    assert cache.decode(stored := cache.encode(findings)) == findings
    assert cache.decode(stored.partition(b"\n")[0]) == {}
