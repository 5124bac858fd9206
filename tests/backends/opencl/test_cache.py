import os
from pathlib import Path

from duolane.backends.opencl.cache import trim


def test_trimming_keeps_the_newest_programs_and_all_tuning(tmp_path: Path) -> None:
    for age in range(3):
        for name in (f"programs/{age}", f"pocl/AB/{age}/program.bc", f"tuning/{age}.json"):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        for name in (f"programs/{age}", f"pocl/AB/{age}"):
            os.utime(tmp_path / name, (0, 1000 - age))
    trim(tmp_path, keep=2)
    kept = {
        name: sorted(p.stem for p in tmp_path.glob(f"{name}/*"))
        for name in ("programs", "pocl/AB", "tuning")
    }
    assert kept == {"programs": ["0", "1"], "pocl/AB": ["0", "1"], "tuning": ["0", "1", "2"]}
