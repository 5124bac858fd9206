"""The settings of a model's library. Each case is read by every route that takes a folder."""

import json
from contextlib import ExitStack, suppress
from pathlib import Path

import hypothesis
import onnx
import pytest
from hypothesis import strategies as st

from duolane.models.bundle import Bundle, gather
from duolane.models.config import ModelConfig, parse_config
from duolane.models.errors import BadConfig, NotFound
from duolane.models.importers import hub
from duolane.models.importers.local import import_path
from duolane.models.importers.repository import list_repository
from duolane.models.processing.labels import parse_labels
from duolane.models.registry.store.staging import StagedFile
from tests.models.decoders import tiny_decoder
from tests.onnx_models import model
from tests.texts import LEFTOVERS, as_files, modules, tokenizer
from tests.uploads import write_files

TOKENS = "int64[N, L] input_ids, int64[N, L] attention_mask"
NAMES = {"id2label": {"1": "b", "0": "a"}}
ONE_NAME = {"id2label": {"0": "a"}}
BERT_NORMALIZER = {"type": "BertNormalizer", "lowercase": True, "handle_chinese_chars": True}


def graph(inputs, outputs):
    return {"onnx/model.onnx": model(f"({inputs}) => ({outputs}) {{ }}")}


def classifier(config, output="float[N, 2] logits"):
    return graph("float[N, 4] x", output) | {"config.json": config}


def encoder(outputs="float[N, L, 8] last_hidden_state", inputs=TOKENS):
    return graph(inputs, outputs) | {"tokenizer.json": tokenizer(**LEFTOVERS)}


def seer(processor=None, **config):
    files = graph("float[N, C, H, W] pixel_values", "float[N, 9] y") | {"config.json": config}
    return files | ({"preprocessor_config.json": processor} if processor else {})


POOLED = encoder("float[N, L, 8] token_embeddings, float[N, 8] sentence_embedding")
PROMPTS = {"prompts": {"query": "query: ", "document": ""}, "default_prompt_name": "query"}
PROMPTED = {"config_sentence_transformers.json": PROMPTS}


@pytest.fixture
def repositories(tmp_path, monkeypatch):
    """A hub whose repository a/NAME is the folder NAME. A file called `original` names another."""

    class Repository:
        def __init__(self, name, revision=None):
            self.name, self._folder = name, tmp_path / Path(name).name
            if not self._folder.exists():
                raise NotFound(f"{name} could not be downloaded.")
            self.files = [str(path.relative_to(self._folder)) for path in self._folder.rglob("*")]
            self.original = "original" in self.files and self.fetch("original").read_text()

        def fetch(self, file):
            return self._folder / file

    monkeypatch.setattr(hub, "Repository", Repository)
    return tmp_path


def pushed(source, given=None):
    library = source.library.for_files(bool(source.tokenizer), bool(source.labels))
    keys = library.with_overrides(source.config | (given or {})).config()
    labels = source.labels and parse_labels(source.labels.read_bytes())
    bundle = Bundle(None, config=parse_config(json.dumps(keys).encode()), labels=labels)
    return bundle.config_after(ModelConfig())


@pytest.fixture
def unzipped(tmp_path):
    def unzipped(files, inherited=None, given=None):
        with ExitStack() as stack:
            staged = {name: stack.enter_context(StagedFile(tmp_path)) for name in files}
            for name, data in as_files(files).items():
                staged[name].write(data)
            bundle = gather(staged)
            bundle = bundle.with_config(json.dumps(given).encode()) if given else bundle
            return bundle.config_after(inherited or ModelConfig())

    return unzipped


@pytest.fixture
def read(repositories, unzipped, caplog):
    """The config that a push, a hub, a zip and a model repository all give, or their error.

    If a setting cannot be followed, a model repository logs that and uses none of the library's.
    """

    def mounted(folder):
        with ExitStack() as stack:
            [listed] = list_repository(repositories, only=folder.name)
            bundle = listed.bundle(lambda: stack.enter_context(StagedFile(repositories)))
            return bundle.config_after(ModelConfig())

    def outcome(route):
        try:
            return route().as_json()
        except BadConfig as error:
            return str(error)

    def read(files, given=None):
        folder = repositories / f"m{len(list(repositories.iterdir()))}"
        write_files(folder, as_files(files))
        found = outcome(lambda: pushed(import_path(folder, "m", folder), given))
        assert found == outcome(
            lambda: pushed(hub.import_from_hub(f"a/{folder.name}", folder), given)
        )
        assert found == outcome(
            lambda: unzipped(files | ({"duolane.json": given} if given else {}))
        )
        assert found == outcome(lambda: unzipped(files, given=given))
        write_files(folder, as_files({"duolane.json": given} if given else {}))
        caplog.clear()
        served = outcome(lambda: mounted(folder))
        if isinstance(found, str) and found.startswith("The results would differ"):
            [warning] = caplog.messages
            why = warning.partition("gives only tensors, without its library's settings. ")[2]
            assert why and why in found and served == (given or {})
        else:
            assert served == found and not caplog.messages
        return found

    return read


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (classifier(NAMES), {"labels": ["a", "b"]}),
        (classifier(NAMES, "float[N, 2] y"), {"labels": ["a", "b"]}),
        (classifier(NAMES, "float[N, K] logits"), {"labels": ["a", "b"]}),
        (classifier(NAMES) | {"labels.txt": b"c\nd"}, {"labels": ["c", "d"]}),
        (
            classifier(NAMES, "float[N, 8] pooled, float[N, 2] logits"),
            {"labels": ["a", "b"], "labels_output": "logits"},
        ),
        (
            classifier({"architectures": ["BertForSequenceClassification"]}),
            {"labels": ["LABEL_0", "LABEL_1"]},
        ),
        (classifier({"pretrained_cfg": {}, "label_names": ["a", "b"]}), {"labels": ["a", "b"]}),
        (classifier(NAMES, "float[N, L, 2] logits"), {}),
        (classifier(NAMES, "float[N, 8] pooler_output"), {}),
        (
            classifier(NAMES | {"architectures": ["BertForMultipleChoice"]}, "float[N, K] logits"),
            {},
        ),
        (
            classifier(NAMES | {"problem_type": "multi_label_classification"}),
            {"labels": ["a", "b"], "multi_label": True},
        ),
        (classifier(ONE_NAME, "float[N, 1] logits"), {"labels": ["a"]}),
        (
            classifier(ONE_NAME | {"problem_type": "regression"}, "float[N, 1] logits"),
            {"labels": ["a"], "softmax": False},
        ),
        (
            classifier(NAMES | {"sbert_ce_default_activation_function": "torch.nn.Identity"}),
            {"labels": ["a", "b"], "softmax": False},
        ),
        (
            classifier(NAMES | {"sentence_transformers": {"activation_fn": "torch.nn.Sigmoid"}}),
            {"labels": ["a", "b"], "multi_label": True},
        ),
        (
            classifier(NAMES)
            | {"config_sentence_transformers.json": {"model_type": "CrossEncoder"}},
            {"labels": ["a", "b"], "softmax": False},
        ),
    ],
)
def test_a_classifier_gets_its_labels_and_its_activation(read, files, expected):
    assert read(files) == expected


def test_a_config_json_that_is_sent_as_the_labels_brings_its_activation():
    labels = parse_labels(
        json.dumps(NAMES | {"problem_type": "multi_label_classification"}).encode()
    )
    config = Bundle(None, labels=labels).config_after(ModelConfig(softmax=True, max_batch=2))
    assert config == ModelConfig(labels=("a", "b"), multi_label=True, max_batch=2)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"tokenizer_config.json": {"model_max_length": 384}}, {"max_tokens": 384}),
        ({"tokenizer_config.json": {"max_len": 64}}, {"max_tokens": 64}),
        ({"tokenizer_config.json": {"model_max_length": 1e30}}, {}),
        (
            {"config.json": {"model_type": "bert", "max_position_embeddings": 66}},
            {"max_tokens": 66},
        ),
        (
            {"config.json": {"model_type": "mpnet", "max_position_embeddings": 66}},
            {"max_tokens": 64},
        ),
        (
            {"tokenizer_config.json": {"truncation_side": "left"}}
            | encoder(inputs="int64[N, 16] input_ids"),
            {"max_tokens": 16, "truncation_side": "left"},
        ),
        (
            {
                "tokenizer_config.json": {"model_max_length": 512},
                "sentence_bert_config.json": {"max_seq_length": 384, "do_lower_case": True},
            },
            {"max_tokens": 384, "lowercase": True},
        ),
        (modules("Pooling", "Normalize"), {"pooling": "mean", "normalize": True}),
        (modules("Pooling", "Dropout", pooling_mode="lasttoken"), {"pooling": "last"}),
        (modules("Pooling", pooling_mode_weightedmean_tokens=True), {"pooling": "weighted_mean"}),
        (modules("Pooling", "Dense") | POOLED, {"output": "sentence_embedding"}),
        (POOLED | {"config.json": {"model_type": "bert"}}, {"output": "sentence_embedding"}),
        (
            modules("Pooling") | PROMPTED,
            {"pooling": "mean", "prompt": "query: ", "prompts": PROMPTS["prompts"]},
        ),
        (
            modules("Pooling", include_prompt=False) | PROMPTED | POOLED,
            {
                "pooling": "mean",
                "prompt": "query: ",
                "prompts": PROMPTS["prompts"],
                "pool_prompt": False,
            },
        ),
        (
            modules("Pooling") | {"config_sentence_transformers.json": {"truncate_dim": 4}},
            {"pooling": "mean", "dimensions": 4},
        ),
    ],
)
def test_an_encoder_gets_its_limit_its_prompt_and_its_pooling(read, files, expected):
    assert read(encoder() | files) == {"text": {"max_tokens": 512} | expected}


def test_a_model_without_a_tokenizer_gets_no_text_section(read):
    assert read(graph(TOKENS, "float[N, L, 8] hidden") | modules("Pooling", "Dense")) == {}


CROP = {"do_center_crop": True, "crop_size": 224}
HALF = [0.5] * 3


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            seer({"feature_extractor_type": "ConvNextFeatureExtractor", "size": 224}),
            {"resize": 256, "crop": [224, 224], "resample": "bicubic", "crop_rounding": "down"},
        ),
        (seer({"size": 384}, model_type="resnet"), {"resize": [384, 384], "crop": [384, 384]}),
        (seer({"size": 224, "crop_pct": 0.9} | CROP, model_type="poolformer"), {"resize": 248}),
        (seer({"size": 224, "crop_pct": 0.875} | CROP, model_type="resnet"), {"resize": 256}),
        (seer({"size": {"shortest_edge": 224}, "crop_pct": 0.875} | CROP), {"resize": 256}),
        (seer({"size": 224, "crop_pct": 0.875}), {"resize": 256, "crop": [224, 224]}),
        (seer({"size": 256} | CROP, model_type="deit"), {"resize": [256, 256], "crop": [224, 224]}),
        (seer({"size": 256} | CROP, model_type="clip"), {"resize": 256}),
        (seer({"size": 224}, model_type="levit"), {"resize": 256}),
        (seer({"size": 64}, model_type="swin"), {"resize": [64, 64], "mean": HALF, "std": HALF}),
        (seer({"size": {"height": 64, "width": 32}}), {"resize": [64, 32], "mean": None}),
        (
            seer({"size": 8, "do_rescale": False, "resample": 0}),
            {"scale": 1, "resample": "nearest"},
        ),
        (seer({"size": 288}, model_type="mobilevit"), {"channel_order": "BGR", "mean": None}),
        (
            seer({"rescale_offset": True}, model_type="efficientnet"),
            {"mean": [1.5] * 3, "std": [0.25] * 3},
        ),
        (
            seer() | {"processor_config.json": {"image_processor": {"size": 8}}},
            {"resize": [8, 8], "convert": "pillow"},
        ),
        (
            seer(pretrained_cfg={"input_size": [3, 224, 224], "crop_pct": 0.95}),
            {"resize": 235, "crop": [224, 224], "resample": "bicubic", "crop_rounding": None},
        ),
        (seer(pretrained_cfg={"crop_mode": "squash"}), {"resize": [256, 256]}),
    ],
)
def test_a_processor_becomes_an_image_section(read, files, expected):
    image = read(files)["image"]
    assert {key: image.get(key) for key in expected} == expected


SIZED = {"image": {"resize": [8, 8]}}
UNFOLLOWABLE = {
    "CNN": (encoder() | modules("CNN", "Pooling"), {"text": {"pooling": "mean"}}),
    "['median']": (
        encoder() | modules("Pooling", pooling_mode="median"),
        {"text": {"pooling": "max"}},
    ),
    "Pooling in modules.json is missing": (
        encoder() | {"modules.json": modules("Pooling")["modules.json"]},
        {"text": {"pooling": "cls"}},
    ),
    "chat template": (
        encoder() | {"sentence_bert_config.json": {"modality_config": {"message": {}}}},
        {"text": {"prompt": "user: "}},
    ),
    "processing_kwargs": (
        encoder() | {"sentence_bert_config.json": {"processing_kwargs": {"text": {}}}},
        {"text": None},
    ),
    "do_lower_case": (
        encoder()
        | {"tokenizer.json": tokenizer(normalizer=BERT_NORMALIZER)}
        | {"tokenizer_config.json": {"do_lower_case": False}},
        {"text": {"lowercase": False}},
    ),
    "Tanh": (
        classifier(NAMES | {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}),
        {"softmax": False},
    ),
    "2 labels": (classifier(NAMES, "float[N, 3] logits"), {"labels": ["a", "b", "c"]}),
    "Donut": (seer({"image_processor_type": "DonutImageProcessor"}), SIZED),
    "longest_edge": (seer({"size": {"shortest_edge": 8, "longest_edge": 9}}), {"image": None}),
    "`size` keeps": (seer({"size": {"shortest_edge": 8}}), {"image": {"crop": 8}}),
    "do_resize": (seer({"do_resize": False}), "imagenet"),
    "do_pad": (seer({"do_pad": True, "pad_size": 256}), SIZED),
    "`crop_size` is over": (seer({"size": 200} | CROP), SIZED),
    "crop_mode": (seer(pretrained_cfg={"crop_mode": "border"}), SIZED),
}


@pytest.mark.parametrize("name", UNFOLLOWABLE)
def test_a_setting_that_cannot_be_followed_is_named_until_a_key_settles_it(read, name):
    files, given = UNFOLLOWABLE[name]
    for unrelated in (None, {"text": {"max_tokens": 9}, "image": {"layout": "NCHW"}}):
        assert name in read(files, unrelated)
    assert isinstance(read(files, {"image": given} if isinstance(given, str) else given), dict)


@pytest.mark.parametrize(
    "files",
    [
        encoder() | {"modules.json": [7]},
        encoder() | {"tokenizer_config.json": b"{"},
        encoder() | {"config_sentence_transformers.json": PROMPTS | {"prompts": {}}},
        classifier({"id2label": {"1": "a", "2": "b"}}),
        seer({"size": "large"}),
        seer({"size": 8, "resample": 9}),
    ],
)
def test_a_malformed_file_is_named(read, files):
    assert list(files)[-1] in read(files)


SOUND = [
    encoder() | modules("Pooling") | PROMPTED | {"tokenizer_config.json": {"max_len": 9}},
    classifier(NAMES | {"architectures": ["BertModel"], "problem_type": "regression"}),
    seer({"size": 8, "crop_pct": 0.5, "resample": 3, "image_std": 2} | CROP, model_type="resnet"),
    seer(pretrained_cfg={"input_size": [3, 8, 8]}),
]
ODD = [None, True, 0, -1, 10**30, 1e308, float("nan"), "", "\ud800", [], [[]], {}, {"0": "\ud800"}]


@hypothesis.settings(suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(st.sampled_from(SOUND), st.sampled_from(ODD), st.data())
def test_any_value_in_a_librarys_file_gives_a_config_or_a_clear_error(unzipped, files, odd, data):
    name = data.draw(st.sampled_from([n for n in files if isinstance(files[n], dict | list)]))
    keys = list(files[name]) if isinstance(files[name], dict) else []
    key = data.draw(st.sampled_from([*keys, None]))
    with suppress(BadConfig):
        config = unzipped(files | {name: files[name] | {key: odd} if key else odd})
        assert ModelConfig.model_validate_json(config.model_dump_json()) == config


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"output": "sentence_embedding"}, {"output": "sentence_embedding", "normalize": True}),
        ({"pooling": "cls", "normalize": False}, {"pooling": "cls"}),
        (
            {"truncate": False},
            {"output": "sentence_embedding", "normalize": True, "truncate": False},
        ),
    ],
)
def test_the_users_keys_win_one_by_one(read, given, expected):
    files = POOLED | modules("Pooling", "Normalize")
    files["sentence_bert_config.json"] = {"max_seq_length": 384}
    assert read(files, {"text": given}) == {"text": {"max_tokens": 384} | expected}


def test_the_users_choice_of_scores_replaces_the_librarys(read):
    files = classifier(NAMES | {"problem_type": "multi_label_classification"})
    assert read(files, {"softmax": False}) == {"labels": ["a", "b"], "softmax": False}
    assert read(files, {"labels": ["c", "d"]}) == {"labels": ["c", "d"], "multi_label": True}


def test_the_files_replace_only_what_they_speak_of_in_an_inherited_config(unzipped):
    old = ModelConfig(max_batch=2, text={"prompt": "old", "truncate": False, "pooling": "cls"})
    text = {"max_tokens": 512, "truncate": False, "pooling": "mean"}
    assert unzipped(encoder() | modules("Pooling"), old) == ModelConfig(max_batch=2, text=text)


@pytest.mark.parametrize(
    "steps", [modules("Pooling", "Dense"), modules("Pooling", pooling_mode=["mean", "max"])]
)
def test_a_zip_whose_graph_lacks_steps_is_told_that_push_adds_them(unzipped, steps):
    with pytest.raises(BadConfig, match="`duolane push` of its folder adds"):
        unzipped(encoder() | steps)
    assert unzipped(encoder() | steps, given={"text": {"pooling": "max"}}).text.pooling == "max"


def test_a_model_in_tritons_layout_gains_no_section_that_it_did_not_ask_for(unzipped):
    files = encoder() | modules("Pooling", "Dense") | {"tokenizer_config.json": {"max_len": 64}}
    files["1/model.onnx"] = files.pop("onnx/model.onnx")
    assert unzipped(files) == ModelConfig()
    asked = unzipped(files | {"duolane.json": {"text": {"pooling": "cls"}}})
    assert asked == ModelConfig(text={"pooling": "cls", "max_tokens": 64})


def test_a_conversion_gets_its_pooling_from_its_original_or_fails(repositories):
    files = encoder() | {"config.json": {"model_type": "bert"}, "original": b"a/trained"}
    write_files(repositories / "converted", as_files(files))
    with pytest.raises(BadConfig, match="pooling is unknown, since a/trained"):
        pushed(hub.import_from_hub("a/converted", repositories))
    write_files(repositories / "trained", as_files(modules("Pooling") | PROMPTED))
    text = pushed(hub.import_from_hub("a/converted", repositories)).text
    assert (text.pooling, text.prompt) == ("mean", "query: ")


def seer_of(outputs, processor=None, inputs="float[N, C, H, W] pixel_values", **config):
    files = {"config.json": config, "preprocessor_config.json": processor or {"size": 224}}
    return graph(inputs, outputs) | files


BOXES = "float[N, Q, K] logits, float[N, Q, 4] pred_boxes"


def test_detr_keeps_a_pictures_shape_and_has_a_class_for_no_object(read):
    processor = {"feature_extractor_type": "DetrFeatureExtractor", "size": 800, "max_size": 1333}
    masked = "float[N, C, H, W] pixel_values, int64[N, 64, 64] pixel_mask"
    config = read(seer_of(BOXES, processor, masked, model_type="detr", **NAMES))
    image, detect = config["image"], config["detect"]
    assert (image["fit"], image["resize"], image["max_side"]) == ("keep_aspect", 800, 1333)
    assert (detect["activation"], detect["background"], detect["overlap"]) == ("softmax", 2, 1)
    assert config["labels"] == ["a", "b"]


def test_a_users_threshold_leaves_a_detectors_other_settings(read):
    files = seer_of(BOXES, model_type="rt_detr", num_queries=30, **NAMES)
    detect = read(files, {"detect": {"threshold": 0.9}})["detect"]
    assert (detect["threshold"], detect["max_detections"], detect["all_classes"]) == (0.9, 30, True)
    assert "detect" not in read(files, {"image": None})


def test_a_detector_of_an_unknown_kind_is_not_guessed_at(read):
    assert "detect.activation" in read(
        seer_of(BOXES, {"image_processor_type": "RTDetrImageProcessor"}, model_type="novel")
    )


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ("float[N, T, 8] last_hidden_state", {"output": "last_hidden_state", "pooling": "cls"}),
        (
            "float[N, T, 8] last_hidden_state, float[N, 8] pooler_output",
            {"output": "pooler_output"},
        ),
        ("float[N, 8, H, W] reconstruction", None),
    ],
)
def test_an_image_model_without_a_head_gives_embeddings(read, outputs, expected):
    assert read(seer_of(outputs, model_type="dinov2")).get("image_embedding") == expected


def test_a_token_classifier_has_its_labels(read):
    config = {"architectures": ["BertForTokenClassification"], **NAMES}
    assert read(encoder("float[N, L, 2] logits") | {"config.json": config})["labels"] == ["a", "b"]


def test_a_yolo_export_is_configured_by_its_own_metadata(read, tmp_path):
    files = graph("float[N, 3, H, W] images", "float[N, 6, B] output0")
    names = str({0: "traffic light", 1: "pilot's cap, 2: 'x'"})
    metadata = {"author": "Ultralytics", "task": "detect", "names": names, "imgsz": "[320, 416]"}
    metadata["description"] = "Ultralytics YOLOv8n model trained on UA-DETRAC/data.yaml"
    onnx.helper.set_model_props(files["onnx/model.onnx"], metadata)
    config = read(files)
    assert config["labels"] == ["traffic light", "pilot's cap, 2: 'x'"]
    assert (config["image"]["fit"], config["image"]["resize"]) == ("letterbox", [320, 416])
    assert config["detect"]["packed"]
    onnx.save(files["onnx/model.onnx"], alone := tmp_path / "yolo.onnx")
    assert pushed(import_path(alone, "m", tmp_path)).as_json() == config


def decoder(inputs="float[N, 2, P, 4] past", **config):
    files = graph(f"{TOKENS}, {inputs}", "float[N, L, 9] logits, float[N, 2, T, 4] present")
    ends = files["onnx/model.onnx"].graph
    ends.input[2].name, ends.output[1].name = "past_key_values.0.key", "present.0.key"
    config = {"architectures": ["AnyForCausalLM"], "max_position_embeddings": 64} | config
    return files | {"tokenizer.json": tokenizer(), "config.json": config}


NAMED_TEMPLATES = [{"name": "tools", "template": "a"}, {"name": "default", "template": "b"}]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (decoder(eos_token_id=0), {"end_tokens": [0]}),
        (
            decoder(eos_token_id=0) | {"generation_config.json": {"eos_token_id": [3, 4]}},
            {"end_tokens": [3, 4]},
        ),
        (
            decoder(architectures=None)
            | {"genai_config.json": {"model": {"context_length": 32, "eos_token_id": 5}}},
            {"context": 32, "end_tokens": [5]},
        ),
        (
            decoder()
            | {"tokenizer_config.json": {"chat_template": NAMED_TEMPLATES, "bos_token": "<s>"}}
            | {"special_tokens_map.json": {"eos_token": {"content": "</s>"}}},
            {"chat_template": "b", "template_tokens": {"bos_token": "<s>", "eos_token": "</s>"}},
        ),
        (
            decoder()
            | {"tokenizer_config.json": {"chat_template": "older"}}
            | {"chat_template.jinja": "é\r\nb".encode("utf-16")},
            {"chat_template": "é\nb"},
        ),
    ],
)
def test_a_language_models_files_say_how_it_generates(read, files, expected):
    assert read(files)["generate"] == {"context": 64} | expected
    assert read(files, {"generate": {"context": 9}})["generate"] == expected | {"context": 9}


@pytest.mark.parametrize(
    ("files", "given"),
    [
        (decoder(architectures=["AnyForSequenceClassification"]), None),
        (decoder(is_encoder_decoder=True), None),
        (decoder("float[N, 2, 8, 4] past"), None),
        (decoder("float[H, 4, P] past"), None),  # as BLOOM's
        (decoder("float[N, H, P, 4] past"), None),
        (decoder("float[N, 2, P, 4] past, float[N, 4] pixels"), None),
        (decoder() | {"modules.json": modules()["modules.json"]}, None),
        (decoder(), {"generate": None}),
        (decoder(), {"outputs": ["logits"]}),
        (decoder(), {"text": {"pooling": "last"}}),
    ],
)
def test_other_uses_of_a_decoder_do_not_generate(read, files, given):
    assert "generate" not in read(files, given)


def test_an_empty_template_file_is_refused(read):
    assert "'chat_template.jinja' is empty" in read(decoder() | {"chat_template.jinja": b""})


def test_a_new_version_loses_the_last_ones_template_and_keeps_its_promises(unzipped):
    last = {"generate": {"context": 9, "chat_template": "a", "per_token_ms": 50}}
    config = unzipped(decoder(), inherited=ModelConfig.model_validate(last))
    assert config.as_json()["generate"] == {"context": 64, "per_token_ms": 50}


def test_a_language_model_in_tritons_layout_generates(unzipped):
    files = decoder()
    files["1/model.onnx"] = files.pop("onnx/model.onnx")
    assert unzipped(files).as_json() == {"generate": {"context": 64}}


def test_a_hub_with_weights_and_an_onnx_file_gives_one_that_generates(repositories):
    without_cache = as_files(graph(TOKENS, "float[N, L, 320] logits"))
    write_files(tiny_decoder(repositories / "both"), without_cache)
    assert pushed(hub.import_from_hub("a/both", repositories)).generate
    named = hub.import_from_hub("a/both/onnx/model.onnx", repositories)
    assert not pushed(named).generate and "not generate text: it has no KV cache" in named.notes[-1]

    write_files(tiny_decoder(repositories / "other", model_type="gemma"), as_files(decoder()))
    assert hub.import_from_hub("a/other", repositories).model.parent.name == "onnx"


def test_a_push_names_the_sampling_settings_that_are_not_applied(tmp_path):
    steering = {"repetition_penalty": 1.1, "top_k": 20, "top_p": 1.0}
    write_files(tiny_decoder(tmp_path), as_files({"generation_config.json": steering}))
    assert ": top_k, repetition_penalty." in import_path(tmp_path, "", tmp_path).notes[-1]


def test_a_config_may_set_one_key_of_generate_and_leave_the_rest_to_the_files(read):
    files = decoder() | {"chat_template.jinja": b"a"}
    given = {"generate": {"per_token_ms": 50, "chat_template": None}}
    assert read(files, given)["generate"] == {"context": 64, "per_token_ms": 50}
