from contextlib import ExitStack

import pytest

from duolane.models.errors import DuolaneError, SetupError
from duolane.models.importers.local import import_path
from duolane.models.importers.repository import list_repository, version_folders
from duolane.models.importers.triton import bundle_from_triton
from duolane.models.registry.store.staging import StagedFile
from tests.onnx_models import mlp
from tests.uploads import with_external_data, write_files

PBTXT = b'backend: "onnxruntime" max_batch_size: 8 output { name: "y" label_filename: "names" }'


def needing(location):
    return with_external_data(mlp(2, 2), location)[0]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture
def read(root, tmp_path):
    """Each version's model, other files' names, config and labels, or why it cannot be read."""

    def read_one(listed):
        with ExitStack() as stack:
            try:
                bundle = listed.bundle(lambda: stack.enter_context(StagedFile(tmp_path)))
            except DuolaneError as error:
                return str(error)
            config = bundle.config_after(None).as_json()
            return bundle.model.path.read_bytes(), sorted(bundle.companions), config

    def read(files=None, name=None):
        write_files(root, files or {})
        return {(each.name, each.number): read_one(each) for each in list_repository(root, name)}

    return read


def test_tritons_layout_keeps_its_numbers_and_settings(read):
    found = read(
        {
            "a/config.pbtxt": b"\xef\xbb\xbf" + PBTXT + b"\r\n",
            "a/names": b"\xef\xbb\xbfcat \r\ndog\r\n",
            "a/3/model.onnx": b"three",
            "a/10/model.onnx": needing("weights/w.bin"),
            "a/10/weights/w.bin": b"",
            "a/10/._model.onnx": b"",
            "a/007/model.onnx": b"not a version",
            "7/1/model.onnx": b"a name of digits",
            "docs/notes.txt": b"",
            ".git/1/model.onnx": b"",
            "README.md": b"",
        }
    )
    config = {"max_batch": 8, "labels": ["cat", "dog"], "labels_output": "y"}
    assert found == {
        ("7", 1): (b"a name of digits", [], {}),
        ("a", 3): (b"three", [], config),
        ("a", 10): (needing("weights/w.bin"), ["weights/w.bin"], config),
    }


@pytest.mark.parametrize(
    ("policy", "numbers"),
    [
        ("", [1, 2, 5]),
        ("version_policy { all {} }", [1, 2, 5]),
        ("version_policy { latest { num_versions: 2 } }", [2, 5]),
        ("version_policy { specific { versions: 2 } }", [2]),
    ],
)
def test_the_version_policy_is_followed(read, policy, numbers):
    files = {f"a/{number}/model.onnx": b"" for number in (1, 2, 5)}
    assert [number for _, number in read(files | {"a/config.pbtxt": policy.encode()})] == numbers


def test_a_plain_folder_gives_each_model_the_files_named_after_it(read):
    found = read(
        {
            "a.onnx": b"a",
            "a.json": b'{"max_batch": 2}',
            "a.labels.txt": b"x\ny\n",
            "a.v2.onnx": needing("a.v2.onnx.data"),
            "a.v2.onnx.data": b"",
            "b/model.onnx": b"b",
            "b/tokenizer.json": b"{}",
        }
    )
    assert found == {
        ("a", 1): (b"a", [], {"max_batch": 2, "labels": ["x", "y"]}),
        ("a.v2", 1): (needing("a.v2.onnx.data"), ["a.v2.onnx.data"], {}),
        ("b", 1): (b"b", ["tokenizer.json"], {}),
    }


@pytest.mark.parametrize(
    ("path", "own_name", "number"),
    [("model.onnx", "model", 1), ("4/model.onnx", "models", 4), ("iris/4/model.onnx", "iris", 4)],
)
def test_a_lone_model_takes_the_name_that_kserve_gives(read, path, own_name, number):
    assert read({path: b"m"}) == {(own_name, number): (b"m", [], {})}
    assert read(name="flowers") == {("flowers", number): (b"m", [], {})}


def test_a_kubernetes_volumes_links_are_followed_and_its_hidden_folders_are_not(read, root):
    files = {"a.onnx": b"a", "a.json": b'{"max_batch": 2}', "b/2/model.onnx": b"b"}
    write_files(root / "..2026_12_25", files)
    (root / "..data").symlink_to("..2026_12_25")
    for name in ("a.onnx", "a.json", "b"):
        (root / name).symlink_to(f"..data/{name}")
    (root / "b/2/loop").symlink_to(".")
    assert read() == {("a", 1): (b"a", [], {"max_batch": 2}), ("b", 2): (b"b", [], {})}


def test_links_lead_only_to_where_the_model_itself_is(read, root, tmp_path):
    write_files(
        tmp_path, {"volume/model.onnx": needing("w.bin"), "volume/w.bin": b"", "private": b""}
    )
    for name in ("model.onnx", "w.bin"):
        (root / name).symlink_to(tmp_path / "volume" / name)
    assert read() == {("model", 1): (needing("w.bin"), ["w.bin"], {})}
    (root / "labels.txt").symlink_to(tmp_path / "private")
    assert "'labels.txt' is a link that leads outside" in read()["model", 1]


@pytest.mark.parametrize("name", ["w.bin", "w" * 200])
@pytest.mark.parametrize("offset", [0, (1 << 20) - 12])
def test_only_the_files_that_a_model_names_are_taken(read, name, offset):
    model = needing(name)
    model = bytes(max(0, offset - model.index(b"location"))) + model
    found = read({"m.onnx": model, name: b"", "keys.txt": b"admin secret", "config.json": b"{}"})
    assert found == {("m", 1): (model, [name], {})}


def test_a_model_that_cannot_be_read_says_why_and_costs_only_itself(read, root):
    (root / "link.onnx").symlink_to("nowhere")
    found = read(
        {
            "good.onnx": b"m",
            "labels/config.pbtxt": PBTXT,
            "labels/1/model.onnx": b"",
            "python/config.pbtxt": b'backend: "python"',
            "python/1/model.py": b"",
            "empty/config.pbtxt": b"",
            "typo.onnx": b"",
            "typo.json": b'{"max_bach": 1}',
        }
    )
    assert found.pop(("good", 1)) == (b"m", [], {})
    causes = {"labels": "'names'", "python": "'python'", "empty": "no .onnx", "typo": "max_bach"}
    causes["link"] = "cannot be read"
    assert {name for (name, _), why in found.items() if causes[name] in why} == causes.keys()


@pytest.mark.parametrize(
    ("files", "cause"),
    [({"my model.onnx": b""}, "not a valid"), ({"a.onnx": b"", "a/model.onnx": b""}, "twice")],
)
def test_a_repository_whose_names_cannot_be_served_stops_the_start(read, files, cause):
    with pytest.raises(SetupError, match=cause):
        read(files)


@pytest.mark.parametrize("other", ["iris.onnx", "resnet/1/model.onnx", "7/1/model.onnx"])
def test_a_version_among_models_stops_the_start(read, other):
    with pytest.raises(SetupError, match="2024 looks like a version"):
        read({"2024/model.onnx": b"", other: b""})


def test_a_location_too_long_for_a_files_name_is_passed_over(read):
    model = mlp(2, 2)
    model.metadata_props.add(key="location", value="x" * 300)
    assert read({"m.onnx": model.SerializeToString()})["m", 1][1] == []


def test_a_missing_folder_stops_the_start(root):
    with pytest.raises(SetupError, match="No such file"):
        list_repository(root / "absent")


@pytest.mark.parametrize("stray", ["02", "\N{ARABIC-INDIC DIGIT TWO}", "2.bak"])
def test_every_route_passes_over_the_folders_that_triton_does(read, root, tmp_path, stray):
    one, other = mlp(2, 2).SerializeToString(), mlp(2, 3).SerializeToString()
    files = {"1/model.onnx": one, f"{stray}/model.onnx": other}
    assert read({f"a/{name}": data for name, data in files.items()}) == {("a", 1): (one, [], {})}
    assert import_path(root / "a", "a", tmp_path).model.read_bytes() == one
    with ExitStack() as stack:
        staged = {name: stack.enter_context(StagedFile(tmp_path)) for name in files}
        assert bundle_from_triton({}, staged).model is staged["1/model.onnx"]


def test_tensorflow_servings_versions_may_have_leading_zeros(root):
    write_files(root, {"00000123/saved_model.pb": b"", "0/model.onnx": b"", "07/model.onnx": b""})
    assert version_folders(root) == {0: root / "0", 123: root / "00000123"}
