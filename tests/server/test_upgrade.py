"""The data folder that commit 4ec7437 wrote, on today's server. Its README says what is in it."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.live import assert_error, running
from tests.onnx_models import assert_matches, mlp, normal, reference, scale
from tests.pictures import saved

RELEASED = Path(__file__).parents[1] / "models/registry/store/4ec7437"
DESCRIBED = json.loads((RELEASED / "described.json").read_text(encoding="utf-8"))
ONES = {"x": [[1, 1, 1]]}


def factor(server, name):
    return server.answer(name, ONES)["outputs"]["y"][0][0]


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def holds(found, expected):
    """A later release may add keys."""
    if isinstance(expected, dict) and expected:
        return all(key in found and holds(found[key], each) for key, each in expected.items())
    return found == expected


def check_answers(server):
    assert factor(server, "scale") == 2
    assert [factor(server, f"scale/versions/{n}") for n in (2, 3, 4)] == [2, 3, 4]
    assert factor(server, "scale/versions/trial") in (2, 3)
    assert_error(server.predict("scale/versions/1", ONES), 503, "not_ready", "unloaded")
    assert_error(server.predict("scale/versions/5", ONES), 404, "not_found")

    [found] = server.answer("colours", saved(Image.new("RGB", (8, 8), (0, 255, 51))))["results"]
    powers = np.exp((np.array([255, 51, 0]) / 255 - 0.5) / 0.25)
    assert [each["label"] for each in found["classes"]] == ["vert é", "blue", "red"]
    assert [each["score"] for each in found["classes"]] == pytest.approx(
        powers / powers.sum(), abs=1e-5
    )

    # Cut to [CLS] the cat [SEP], which are the tokens 2, 4, 5 and 3.
    [found] = server.answer("words", b'{"text": "the cat sat"}')["results"]
    assert found == {"embedding": [3.5, 1], "truncated": True}

    inputs, network = {"x": normal(1, 16)}, mlp(16, 32, 4)
    assert_matches(server.answer("Net.v2", inputs)["outputs"], network, inputs)
    answer = server.answer("Net.v2", inputs, precision="int8")
    error = np.abs(answer["outputs"]["y"] - reference(network, inputs)["y"]).max()
    assert answer["served"]["precision"] == "int8" and 1e-3 < error < 0.05


def check_descriptions_and_files(server):
    def downloaded(path, **params):
        return hashlib.sha256(server.get(f"/models/{path}", params=params).content).hexdigest()

    names = [each["name"] for each in server.get("/models").json()["models"]]
    assert names == ["Net.v2", "colours", "scale", "words"]
    assert server.get("/models/scale/aliases").json() == {
        "default": {"version": 2},
        "trial": {"weights": {"2": 90, "3": 10}},
    }
    for path, expected in DESCRIBED.items():
        found = server.get(f"/models/{path}").json()
        assert holds(found, expected) and found["config"] == expected["config"], found
        assert downloaded(f"{path}/file") == expected["sha256"]
        for name, sha256 in expected["files"].items():
            assert downloaded(f"{path}/files/{name}") == sha256
        for precision, variant in expected["variants"].items():
            assert downloaded(f"{path}/file", precision=precision) == variant["sha256"]


def test_the_data_folder_of_4ec7437_opens_whole_and_unchanged_and_goes_on(tmp_path):
    shutil.copytree(RELEASED / "store", tmp_path / "data/store")
    with running(tmp_path / "data", "--opencl-device", "none") as server:
        check_answers(server)
        check_descriptions_and_files(server)
        assert contents(tmp_path / "data/store") == contents(RELEASED / "store")

        server.post("/models/scale/versions/1/load").raise_for_status()
        assert factor(server, "scale/versions/1") == 1
        added = server.upload("scale", scale(6))
        assert (added["version"], added["config"]) == (6, DESCRIBED["scale/versions/4"]["config"])
        assert [factor(server, name) for name in ("scale", "scale/versions/6")] == [2, 6]
        assert server.upload("gone", scale(6))["version"] == 2
