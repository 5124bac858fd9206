"""What a server still holds once a model is gone. `benchmarks.memory` measures the bytes."""

import json
import signal
import sys
from collections import Counter

from tests import live
from tests.live import eventually, running
from tests.onnx_models import scale

# Without the collector, which comes to a long-lived object in a cycle only after hours.
COUNTING = """
import collections, gc, json, signal
from duolane.server.cli.main import main

def count(*_):
    kinds = (type(each) for each in gc.get_objects())
    names = [kind.__name__ for kind in kinds if str(kind.__module__).startswith("duolane")]
    print("Objects:", json.dumps(collections.Counter(names)), flush=True)

signal.signal(signal.SIGUSR1, count)
gc.disable()
main()
"""

# The dashboard's record of the devices' load, which is bounded and names no model.
HISTORY = {"Second", "Span"}


def test_uploading_asking_and_deleting_leaves_no_object_behind(tmp_path, monkeypatch):
    (script := tmp_path / "counting").write_text(f"#!{sys.executable}\n{COUNTING}")
    script.chmod(0o755)
    monkeypatch.setattr(live, "DUOLANE", script)

    def objects():
        before = server.log.count("Objects:")
        server.process.send_signal(signal.SIGUSR1)
        eventually(lambda: server.get("/v2") and server.log.count("}\n") > before)
        counts = json.loads(server.log.rpartition("Objects:")[2].partition("\n")[0])
        return Counter({kind: count for kind, count in counts.items() if kind not in HISTORY})

    def cycle(name, factor):
        server.put(f"/models/{name}", content=scale(factor).SerializeToString()).raise_for_status()
        server.put(f"/models/{name}/aliases/stable", json={"version": 1}).raise_for_status()
        for mode in ("latency", "throughput"):
            server.answer(name, {"x": [[1, 1, 1]]}, mode=mode)
        assert server.predict(name, {"x": [[1, 1, 1]]}, deadline_ms=0.001).status_code >= 422
        assert server.predict(name, b"{").status_code == 400
        server.delete(f"/models/{name}").raise_for_status()

    with running(tmp_path / "data", "--opencl-device", "none") as server:
        cycle("first", 1)
        before = objects()
        for number in range(2, 5):
            cycle(f"m{number}", number)
        # The latest of a kind may be kept, but not one for each cycle.
        assert {kind: n for kind, n in (objects() - before).items() if n >= 3} == {}
