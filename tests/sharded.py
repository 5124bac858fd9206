"""A server's ranks, and a small model to split among them."""

import numpy as np
import psutil

from tests.onnx_models import reference
from tests.whole_blocks import transformer

MODEL, TWO = transformer(), {"shards": 2}


def ranks_of(server, role="shards"):
    found = []
    for process in psutil.Process(server.process.pid).children(recursive=True):
        try:
            if " ".join(process.cmdline()[3:5]).endswith(f"rank_main {role}"):
                found.append((process.environ()["PMI_RANK"], process))
        except psutil.NoSuchProcess:
            continue
    return [process for _, process in sorted(found, key=lambda pair: pair[0])]


def have_ended(processes):
    try:
        return all(not each.is_running() or each.status() == "zombie" for each in processes)
    except psutil.NoSuchProcess:
        return False


def assert_right(server, name, inputs, model=MODEL, **params):
    answer = server.answer(name, inputs, **params)
    expected = reference(model, inputs)["hidden"]
    np.testing.assert_allclose(answer["outputs"]["hidden"], expected, atol=1e-4)
    return answer["served"]
