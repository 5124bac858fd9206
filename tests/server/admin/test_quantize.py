import json
import subprocess

import numpy as np
import onnx
import pyopencl as cl
import pytest

from tests.live import DUOLANE, NO_OPENCL, assert_error, eventually, running
from tests.onnx_models import assert_matches, mlp, model, normal, npy, npz, reference, scale
from tests.quantizing import (
    MEAN,
    PICTURES,
    SIDE,
    VOCABULARY,
    pictures,
    texts,
    tiny_encoder,
    tiny_resnet,
)
from tests.texts import tokenizer
from tests.uploads import with_external_data, write_files, zipped

ROWS = npz(x=normal(32, 16))
X = {"x": normal(2, 16, seed=1)}


def quantize(server, path, samples, **params):
    return server.post(f"/models/{path}/quantize", files={"samples": samples}, params=params)


def download(server, name, precision="int8"):
    return onnx.load_from_string(server.get(f"/models/{name}/file?precision={precision}").content)


@pytest.fixture(scope="module")
def quantized(server):
    """The answer to quantizing a small ResNet."""
    server.upload("to-quantize", tiny_resnet(), PICTURES | NO_OPENCL)
    photos = {f"photos/{name}": data for name, data in pictures(12).items()}
    response = quantize(
        server, "to-quantize", zipped(photos | {"photos/Thumbs.db": b"?", "README.md": b"# Cats"})
    )
    assert response.status_code == 200, response.text
    return response.json()


def test_a_zip_of_pictures_gives_a_variant_that_both_lanes_run(server, quantized):
    report = quantized["report"]
    assert (quantized["state"], quantized["serves"], quantized["version"]) == ("ready", True, 1)
    assert (report["samples"], report["held_out"], report["layers"]) == (12, 6, 7)
    assert report["top1_agreement"] >= report["min_agreement"] and report["worst_layers"]
    assert (report["skipped_files"], report["skipped_count"]) == (["README.md"], 1)
    assert report["speed"].keys() == {"latency", "throughput"}
    assert quantized["used_by_auto"] == any(s["speedup"] >= 1.05 for s in report["speed"].values())
    assert server.get("/models/to-quantize").json()["variants"]["int8"]["report"] == report

    inputs, variant = {"input": normal(1, 3, SIDE, SIDE)}, download(server, "to-quantize")
    assert variant.ByteSize() == report["size_bytes"]
    for mode in ("latency", "throughput"):
        answer = server.answer("to-quantize", inputs, precision="int8", mode=mode)
        assert answer["served"]["precision"] == "int8"
        assert_matches(answer["outputs"], variant, inputs)
    assert_matches(server.answer("to-quantize", inputs)["outputs"], tiny_resnet(), inputs)
    assert server.get("/models/to-quantize/file").content == tiny_resnet().SerializeToString()


@pytest.mark.parametrize(
    ("samples", "params", "mention"),
    [
        (b"", {}, "No samples came"),
        (zipped({"__MACOSX/._a": b"?"}), {}, "8 to 1000 samples, but none came"),
        (npy(normal(8, 3, 9, 9)), {}, "must have shape [-1, 3, 32, 32]"),
        (zipped(pictures(8) | {"d/bad.jpg": b"\xff\xd8\xff?"}), {}, "'d/bad.jpg'"),
        (ROWS, {"min_agreement": 99}, "min_agreement"),
        (ROWS, {"min_cosine": 2}, "min_cosine"),
        (ROWS, {"min_cosine": 0.9}, "min_cosine is for embedders"),
        (ROWS, {"precision": "int4"}, "precision"),
    ],
    ids=["empty", "litter", "shape", "unreadable", "floor", "cosine", "no embedder", "precision"],
)
def test_bad_input_leaves_the_version_as_it_was(server, quantized, samples, params, mention):
    before = server.stored_files()
    assert_error(quantize(server, "to-quantize", samples, **params), 400, "bad_input", mention)
    assert server.stored_files() == before
    assert server.get("/models/to-quantize/quantize").json() == quantized


def test_cancelling_a_job_never_removes_the_variant(server, quantized):
    path = "/models/to-quantize/quantize"
    assert_error(server.delete(f"{path}/job"), 404, "not_found", "is being made")

    quantize(server, "to-quantize", zipped({"notes.txt": b"no photos"}), wait="none")
    eventually(lambda: server.get(path).json()["state"] == "failed")
    assert server.delete(f"{path}/job").status_code == 200
    assert server.get(path).json() == quantized

    assert quantize(server, "to-quantize", zipped(pictures(9)), wait="none").status_code == 202
    assert server.delete("/models/to-quantize/versions/1/quantize/job").status_code == 200
    assert server.get(path).json() == quantized


ENCODER = {
    "model": tiny_encoder().SerializeToString(),
    "tokenizer": tokenizer(VOCABULARY),
    "config": json.dumps(MEAN | NO_OPENCL).encode(),
}
FROM_NOTEPAD = "\r\n".join([*texts(16), "", ""]).encode("utf-8-sig")


def test_a_file_of_texts_gives_the_cosine_of_what_predict_returns(server):
    def embeddings(**params):
        results = server.answer("embeds", json.dumps({"text": texts(16)[1::2]}).encode(), **params)
        vectors = np.array([each["embedding"] for each in results["results"]])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    assert server.post("/models/embeds", files=ENCODER).status_code == 201
    report = server.post("/models/embeds/quantize", content=FROM_NOTEPAD).json()["report"]
    assert (report["samples"], report["min_cosine"], report["meets_floor"]) == (16, 0.99, True)
    cosine = (embeddings() * embeddings(precision="int8")).sum(axis=1).mean()
    assert 1 - report["cosine"] == pytest.approx(1 - cosine, rel=0.05)

    strict = quantize(server, "embeds", FROM_NOTEPAD, min_cosine=1).json()
    assert strict["report"]["min_cosine"] == 1 and "min_cosine 1" in strict["warnings"][0]
    assert_error(quantize(server, "embeds", b"the cat"), 400, "bad_input", "a text on each line")


@pytest.mark.slow
def test_the_command_takes_texts_through_a_server_and_without_one(server, tmp_path):
    assert server.post("/models/embeds-by-command", files=ENCODER).status_code == 201
    write_files(tmp_path, ENCODER | {"texts.txt": FROM_NOTEPAD})
    local = ("./model", "--config", "config", "--tokenizer", "tokenizer")
    for output, arguments in (("served", ["embeds-by-command"]), ("local", local)):
        line = [DUOLANE, "quantize", *arguments, "texts.txt", "--min-cosine", "0.98", "-o", output]
        done = subprocess.run(
            [*line, "--url", server.url], capture_output=True, text=True, cwd=tmp_path
        )
        assert done.returncode == 0, done.stderr
        assert all(text in done.stdout for text in ("5 of 5 in int8", "Cosine", "(floor 0.98)"))
    assert (tmp_path / "served").read_bytes() == (tmp_path / "local").read_bytes()


@pytest.fixture(scope="module")
def has_fp16(server):
    """Whether a device that the server uses does, by the driver's own word."""
    used = [device for device in server.get("/devices").json()["devices"] if device["used"]]
    handles = [each for platform in cl.get_platforms() for each in platform.get_devices()]
    able = {each.name.strip() for each in handles if "cl_khr_fp16" in each.extensions}
    return any(device["name"] in able or device["kind"] == "gpu" for device in used)


def test_fp16_is_refused_where_no_device_has_it(server, quantized, has_fp16):
    if has_fp16:
        pytest.skip("a device here has FP16")
    response = quantize(server, "to-quantize", ROWS, precision="fp16")
    assert_error(response, 400, "bad_input", "needs a GPU", "cl_khr_fp16", "Ask for int8")


def test_a_model_with_nothing_to_quantize_says_so(server):
    server.upload("no-layers", scale(3), NO_OPENCL)
    assert_error(server.get("/models/no-layers/quantize"), 404, "not_found", "no 'int8' variant")
    assert_error(server.post("/models/no-layers/quantize"), 400, "bad_input", "No samples")
    response = server.post("/models/no-layers/versions/1/quantize", content=npy(normal(8, 3)))
    assert_error(response, 400, "bad_model", "nothing to quantize")
    assert server.get("/models/no-layers").json()["variants"] == {}

    location = quantize(server, "no-layers", npy(normal(8, 3)), wait="none").headers["location"]
    eventually(lambda: server.get(location).json()["reason"])
    failed = server.get(location).json()
    assert (failed["state"], failed["serves"]) == ("failed", False)
    assert "nothing to quantize" in failed["reason"]
    assert server.answer("no-layers", {"x": [[1, 2, 3]]})["outputs"] == {"y": [[3, 6, 9]]}


@pytest.mark.slow
def test_a_variant_with_most_weights_in_float_is_still_served_as_int8(server):
    embedding = model(
        "(int64[N] id) => (float[N, 4] y) { row = Gather(table, id) y = MatMul(row, w) }",
        table=normal(100, 16),
        w=normal(16, 4),
    )
    graph, weights = with_external_data(embedding)
    files = {"model": graph, "data": ("weights.bin", weights)}
    assert server.post("/models/mostly-float", files=files).status_code == 201
    assert quantize(server, "mostly-float", npy(np.arange(100))).status_code == 200
    answer = server.answer("mostly-float", {"id": [4]}, precision="int8")
    assert_matches(answer["outputs"], download(server, "mostly-float"), {"id": np.array([4])})
    assert answer["served"]["precision"] == "int8"


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_the_latency_lane_runs_a_variant_on_opencl(server, has_fp16, precision):
    if precision == "fp16" and not has_fp16:
        pytest.skip("no device here has FP16")
    server.upload("on-opencl", tiny_resnet(), PICTURES | {"backends": {"latency": "opencl"}})
    files, which = [("samples", each) for each in pictures(8).items()], {"precision": precision}
    made = server.post("/models/on-opencl/quantize", files=files, params=which)
    assert made.status_code == 200, made.text
    lane = made.json()["lanes"]["latency"]
    assert (lane["backend"], lane["nodes_on_host"]) == ("opencl", 0)
    inputs = {"input": normal(1, 3, SIDE, SIDE)}
    answer = server.answer("on-opencl", inputs, mode="latency", **which)
    assert (answer["served"]["backend"], answer["served"]["precision"]) == ("opencl", precision)
    expected = reference(download(server, "on-opencl", precision), inputs)["logits"]
    np.testing.assert_allclose(
        answer["outputs"]["logits"], expected, atol=0.02 * abs(expected).max()
    )


@pytest.mark.slow
def test_a_job_is_followed_cancelled_replaced_restored_and_removed(tmp_path):
    with running(tmp_path / "data", "--opencl-device", "none") as server:
        server.upload("m", mlp(16, 32, 4))
        plain = server.stored_files()
        accepted = quantize(server, "m", ROWS, wait="none", max_error=0)
        assert (accepted.status_code, accepted.json()["state"]) == (202, "quantizing")
        assert_error(quantize(server, "m", ROWS), 409, "conflict", "being made")
        shares = []

        def finished():
            variant = server.get(accepted.headers["location"]).json()
            shares.append((variant.get("progress") or {"share": 1})["share"])
            return variant if variant["state"] in ("ready", "failed") else None

        poor = eventually(finished)
        assert shares == sorted(shares) and any(0 < share < 1 for share in shares)
        assert (poor["serves"], poor["used_by_auto"]) == (True, False)
        assert "under the accuracy floor" in poor["warnings"][0]

        assert quantize(server, "m", ROWS, wait="none").status_code == 202
        assert server.delete("/models/m/quantize").status_code == 200
        assert server.get("/models/m/quantize").json()["sha256"] == poor["sha256"]

        newer = quantize(server, "m", npz(x=normal(64, 16, seed=5)), max_error=1).json()
        assert newer["sha256"] != poor["sha256"] and newer["report"]["meets_floor"]
        assert poor["sha256"] not in [file.name for file in server.stored_files()]

    with running(tmp_path / "data", "--opencl-device", "none") as server:
        restored = server.get("/models/m/quantize").json()
        assert restored | {"lanes": None} == newer | {"lanes": None}
        assert_matches(server.answer("m", X, precision="int8")["outputs"], download(server, "m"), X)

        assert server.delete("/models/m/quantize").status_code == 200
        assert_error(server.predict("m", X, precision="int8"), 400, "bad_input", "int8")
        assert_error(server.get("/models/m/file?precision=int8"), 404, "not_found")
        assert {file.name for file in plain} <= {file.name for file in server.stored_files()}
        assert newer["sha256"] not in [file.name for file in server.stored_files()]

        assert quantize(server, "m", ROWS, wait="none").status_code == 202
        assert server.delete("/models/m").status_code == 200
        eventually(lambda: not any((server.data_dir / "staging").iterdir()))


@pytest.mark.slow
def test_the_command_gives_the_same_file_through_a_server_and_without_one(server, tmp_path):
    def command(*arguments):
        line = [DUOLANE, "quantize", *arguments, "--url", server.url]
        return subprocess.run(line, capture_output=True, text=True, cwd=tmp_path)

    files = {f"photos/{name}": data for name, data in pictures(8).items()}
    files |= {"photos/Thumbs.db": b"?", "net.onnx": tiny_resnet().SerializeToString()}
    write_files(tmp_path, files)
    server.upload("by-command", tiny_resnet(), {"image": "imagenet"} | NO_OPENCL)
    served = command("by-command", "photos", "-o", "served.onnx")
    local = command("net.onnx", "photos", "--image", "imagenet", "-o", "local.onnx")
    for done in (served, local):
        assert done.returncode == 0, done.stderr
        assert "7 of 7 in int8" in done.stdout and "Top-1 agreement" in done.stdout
    assert (tmp_path / "served.onnx").read_bytes() == (tmp_path / "local.onnx").read_bytes()

    for arguments, mention in (
        (("by-command", "photos/000.png"), "but 1 came"),
        (("nobody", "photos"), "no model 'nobody'"),
        (("by-command", "missing.zip"), "missing.zip: No such file"),
        (("net.onnx", "photos"), "give -o FILE"),
        (("net.onnx", "photos", "-o", "x.onnx"), "--image"),
    ):
        done = command(*arguments)
        assert done.returncode == 1 and mention in done.stderr and "Traceback" not in done.stderr
