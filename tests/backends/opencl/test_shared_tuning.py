from duolane.backends.opencl.cache import Finding, read_findings, write_findings
from duolane.backends.opencl.shared_tuning import SharedTuning
from duolane.models.registry.store.disk import DiskStore


def finding(best, *others):
    return Finding(best, frozenset({best, *others}))


def test_replicas_end_with_the_same_best_findings_for_each_device(tmp_path):
    store = DiskStore(tmp_path / "shared", tmp_path)
    write_findings(tmp_path / "a/tuning/cpu.json", {"x": finding("1"), "y": finding("2", "3")})
    write_findings(tmp_path / "b/tuning/cpu.json", {"x": finding("4", "1"), "y": finding("3")})
    write_findings(tmp_path / "b/tuning/gpu.json", gpu := {"x": finding("9")})
    a, b = (SharedTuning(store, tmp_path / name, may_write=True) for name in "ab")
    for each in (a, b, a, b):
        each.exchange()
    settled = store.listing("tuning")
    SharedTuning(store, tmp_path / "new", may_write=False).exchange()
    a.exchange()
    assert store.listing("tuning") == settled and len(settled) == 2
    for name in ("a", "b", "new"):
        cpu = read_findings(tmp_path / name / "tuning/cpu.json")
        assert cpu == {"x": finding("4", "1"), "y": finding("2", "3")}
        assert read_findings(tmp_path / name / "tuning/gpu.json") == gpu


def test_damaged_findings_are_passed_over_and_replaced(tmp_path):
    store = DiskStore(tmp_path / "shared", tmp_path)
    write_findings(tmp_path / "a/tuning/cpu.json", findings := {"x": finding("tile 4")})
    SharedTuning(store, tmp_path / "a", may_write=True).exchange()
    path = store.path(*store.listing("tuning"))
    path.write_bytes(path.read_bytes().replace(b"tile 4", b"tile 5"))
    for name, expected in (("b", {}), ("a", findings), ("b", findings)):
        SharedTuning(store, tmp_path / name, may_write=True).exchange()
        assert read_findings(tmp_path / name / "tuning/cpu.json") == expected
