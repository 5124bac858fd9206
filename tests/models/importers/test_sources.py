import sys

import numpy as np
import onnx
import pytest

from duolane.models.errors import BadConfig, BadInput, BadModel, SetupError
from duolane.models.importers.local import import_path
from duolane.models.importers.tensorflow import compare
from tests.onnx_models import scale
from tests.uploads import with_external_data, write_files, zipped

MODEL = scale(2).SerializeToString()
PBTXT = """
name: "net"  # a comment
platform: 'onnxruntime_onnx'
max_batch_size: 8
input [ { name: "x" data_type: TYPE_FP32 dims: [ -1, 3 ] } ]
output { name: "other", dims: 3 }
output: < name: "y"; label_filename: "class" "es.txt" >
instance_group [ { count: 2 kind: KIND_GPU }, { kind: KIND_CPU } ]
dynamic_batching { default_queue_policy { default_timeout_microseconds: 250000 } }
"""


def triton(tmp_path, pbtxt):
    versions = {f"net/{number}/model.onnx": MODEL for number in (2, 9, 10)}
    config = pbtxt.replace("\n", "\r\n").encode("utf-8-sig")
    write_files(tmp_path, versions | {"net/config.pbtxt": config, "other/1/model.onnx": b""})
    return import_path(tmp_path, "net", tmp_path)


def test_a_triton_repository_gives_its_newest_version_and_its_settings(tmp_path):
    source = triton(tmp_path, PBTXT)
    assert source.model == tmp_path / "net/10/model.onnx"
    assert source.labels == tmp_path / "net/classes.txt"
    assert source.config == {
        "max_batch": 8,
        "queue_timeout_ms": 250,
        "labels_output": "y",
        "outputs": ["other", "y"],
    }
    pinned = triton(tmp_path, "max_batch_size: 0 version_policy { specific { versions: 2 } }")
    assert (pinned.model.parent.name, pinned.config) == ("2", {"batching": False})
    with pytest.raises(BadInput, match=r"\['net', 'other'\]"):
        import_path(tmp_path, "third", tmp_path)


def test_a_folder_that_triton_passes_over_is_no_version(tmp_path):
    write_files(tmp_path, {"net/1/model.onnx": MODEL, "net/02/model.onnx": MODEL})
    write_files(tmp_path, {"plain/model.onnx": MODEL, "plain/01/notes.txt": b""})
    assert import_path(tmp_path, "net", tmp_path).model == tmp_path / "net/1/model.onnx"
    assert import_path(tmp_path / "plain", "m", tmp_path).model == tmp_path / "plain/model.onnx"


@pytest.mark.parametrize(
    ("pbtxt", "mention"),
    [
        ('backend: "python"', "python"),
        ("sequence_batching { }", "sequence_batching"),
        ('input { name: "x" dims: 2 reshape { shape: [] } }', "reshape"),
        ("max_batch_size: many", "max_batch_size"),
        ("input [ {", "cannot be read"),
        ('output { label_filename: "../other/1/model.onnx" }', "outside"),
    ],
)
def test_a_triton_config_that_cannot_be_followed_is_refused(tmp_path, pbtxt, mention):
    with pytest.raises((BadConfig, BadModel), match=mention):
        triton(tmp_path, pbtxt)


def test_a_model_cannot_make_push_send_a_file_from_elsewhere(tmp_path):
    files = {"private": b"", "a/m.onnx": with_external_data(scale(2), "../private")[0]}
    write_files(tmp_path, files | {"b/m.onnx": with_external_data(scale(2), "link")[0]})
    (tmp_path / "b/link").symlink_to(tmp_path / "private")
    for folder in "ab":
        with pytest.raises(BadModel, match="outside the model's folder"):
            import_path(tmp_path / folder, "m", tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("net.pt", b"", "torch.onnx.export"),
        ("net.bin", zipped({"net/data.pkl": ""}), "torch.onnx.export"),
        ("forest.joblib", b"x", "skl2onnx.to_onnx"),
        ("forest", b"\x80\x04", "skl2onnx.to_onnx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pickle_gets_the_export_line(tmp_path, name, content, line):
    write_files(tmp_path, {name: content})
    with pytest.raises(BadModel, match=line):
        import_path(tmp_path / name, "m", tmp_path)


def test_tensorflows_formats_name_the_extra_that_they_need(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    write_files(tmp_path, {"m.tflite": b"\0\0\0\0TFL3"})
    with pytest.raises(SetupError, match=r"pip install '\.\[tensorflow\]'"):
        import_path(tmp_path / "m.tflite", "m", tmp_path)


def test_a_conversion_that_differs_from_its_original_is_refused(tmp_path):
    onnx.save(scale(2), file := tmp_path / "m.onnx")
    assert "agrees" in compare(file, lambda inputs: {"y": inputs["x"] * 2})
    with pytest.raises(BadModel, match="differs"):
        compare(file, lambda inputs: {"y": np.clip(inputs["x"], -10, 10) * 2})


@pytest.mark.parametrize("name", ["labels.txt", "tokenizer.json", "config.json"])
def test_a_linked_file_cannot_make_push_send_a_file_from_elsewhere(tmp_path, name):
    (folder := tmp_path / "model").mkdir()
    onnx.save(scale(2), folder / "model.onnx")
    (tmp_path / "private").write_text("secret")
    (folder / name).symlink_to(tmp_path / "private")
    with pytest.raises(BadModel, match="outside"):
        import_path(folder, "m", tmp_path)
