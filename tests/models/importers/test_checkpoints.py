"""What is decided about safetensors weights before PyTorch is needed."""

import sys

import pytest

from duolane.models.errors import BadConfig, BadModel, SetupError
from duolane.models.importers import hub
from duolane.models.importers.checkpoint.survey import Head, survey
from duolane.models.importers.local import import_path
from duolane.models.library import ModelFiles
from tests.texts import as_files, modules, tokenizer
from tests.uploads import write_files

WEIGHTS = {"model.safetensors": b"never read"}
PROCESSOR = {"preprocessor_config.json": {"size": 8}}


def config(architecture, **keys):
    return {"config.json": {"model_type": "some", "architectures": [architecture], **keys}}


BERT = config("BertModel") | WEIGHTS | {"tokenizer.json": tokenizer()}


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """What a folder and a hub both say, without the extra and without downloading any weights."""
    folder, fetched = tmp_path / "model", []

    class Repository:
        def __init__(self, name, revision=None):
            self.name = str(folder)
            self.files = [str(path.relative_to(folder)) for path in folder.rglob("*.*")]

        def fetch(self, file):
            fetched.append(file)
            return folder / file

    def refusal(files, kind=BadModel):
        write_files(folder, as_files(files))
        with pytest.raises(kind) as local:
            import_path(folder, "m", tmp_path)
        with pytest.raises(kind) as remote:
            hub.import_from_hub("a/model", tmp_path)
        assert str(local.value) == str(remote.value)
        assert all(file.endswith(".json") for file in fetched)
        return str(local.value)

    monkeypatch.setattr(hub, "Repository", Repository)
    monkeypatch.setitem(sys.modules, "torch", None)
    return refusal


def test_without_the_extra_the_error_gives_the_line_that_installs_it(refusal):
    assert "pip install 'duolane[export]'" in refusal(BERT, SetupError)


def test_naming_the_weights_passes_over_a_repositorys_onnx_file(refusal, tmp_path):
    refusal(BERT, SetupError)
    write_files(tmp_path / "model", {"model.onnx": b""})
    with pytest.raises(SetupError, match="needs the `export` extra"):
        hub.import_from_hub("a/model/model.safetensors", tmp_path)


def shards(*names):
    index = {"weight_map": dict(enumerate(names))}
    return config("BertModel") | {"model.safetensors.index.json": index, "a.safetensors": b""}


def dense(**keys):
    return BERT | modules("Pooling", "Dense") | {"2_Dense/config.json": keys}


CODE = {"auto_map": {"AutoModel": "own.Model"}}
REFUSED = {
    "pickles, which can run code": config("BertModel") | {"pytorch_model.bin": b""},
    "'b.bin', which is no safetensors file": shards("a.safetensors", "b.bin") | {"b.bin": b""},
    "'../a.safetensors', which is no": shards("../a.safetensors"),
    "merging any adapter": {"adapter_model.safetensors": b"", "adapter_config.json": {}},
    "never opens pickled weights": dense() | {"2_Dense/pytorch_model.bin": b""},
    "activation 'own.Step'": dense(activation_function="own.Step")
    | {"2_Dense/model.safetensors": b""},
    "(config.json has an `auto_map`)": BERT | config("BertModel", **CODE),
    "(tokenizer_config.json has an `auto_map`)": BERT | {"tokenizer_config.json": CODE},
    "(preprocessor_config.json has an `auto_map`)": BERT | {"preprocessor_config.json": CODE},
    "(modules.json names 'own.Step')": BERT | {"modules.json": [{"type": "own.Step", "path": ""}]},
    "(modules.json names 'Step')": BERT | {"modules.json": [{"type": "Step", "path": ""}]},
    "the steps ['SpladePooling']": BERT | modules("SpladePooling"),
    "'vocab' names the file": BERT | {"tokenizer_config.json": {"vocab": "/elsewhere.txt"}},
    "'anything' names the file": BERT | {"special_tokens_map.json": {"anything": __file__}},
    "'fast_tokenizer_files' names": BERT
    | {"tokenizer_config.json": {"fast_tokenizer_files": ["../t"]}},
    "'checkpoint_path' names": BERT | config("BertModel", model_args={"checkpoint_path": "w.pth"}),
    "has no config.json": WEIGHTS,
    "neither Transformers' nor timm's": WEIGHTS | {"config.json": {"layers": 2}},
    "is quantized": BERT | config("BertModel", quantization_config={"bits": 4}),
    "is a language model of the type": BERT | config("GPT2LMHeadModel"),
    "optimum-cli export onnx": BERT | config("LlamaForCausalLM"),
    "is a T5ForConditionalGeneration": BERT | config("T5ForConditionalGeneration"),
    "is a BartModel": BERT | config("BartModel", is_encoder_decoder=True),
    "is a BertForQuestionAnswering": BERT | config("BertForQuestionAnswering"),
    "is a VisionEncoderDecoderModel": WEIGHTS | PROCESSOR | config("VisionEncoderDecoderModel"),
    "is a Wav2Vec2Model": WEIGHTS
    | config("Wav2Vec2Model")
    | {"preprocessor_config.json": {"sampling_rate": 16000}},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_exported_safely_is_refused_before_any_download(refusal, cause):
    assert cause in refusal(REFUSED[cause])


@pytest.mark.parametrize("file", ["config.json", "modules.json"])
def test_a_malformed_setting_names_its_file(refusal, file):
    assert file in refusal(BERT | {file: [1]}, BadConfig)


def surveyed(folder, files):
    write_files(folder, as_files(files))
    return survey("m", ModelFiles(files, folder.joinpath, "model.onnx"))


@pytest.mark.parametrize(
    ("files", "head", "lacks_pooling"),
    [
        (config("BertForMaskedLM"), Head.TEXT_FEATURES, True),
        (config("T5EncoderModel", is_encoder_decoder=True), Head.TEXT_FEATURES, True),
        (config("Qwen3ForCausalLM") | modules("Pooling"), Head.TEXT_FEATURES, False),
        (config("BertForSequenceClassification") | modules(), Head.TEXT_CLASSES, False),
        (config("BertForTokenClassification"), Head.TOKEN_CLASSES, False),
        (config("DeiTForImageClassificationWithTeacher"), Head.IMAGE_CLASSES, False),
        (config("DetrForObjectDetection", is_encoder_decoder=True), Head.DETECTIONS, False),
        (config("Dinov2Model") | PROCESSOR, Head.IMAGE_FEATURES, False),
        ({"config.json": {"pretrained_cfg": {}}}, Head.TIMM, False),
    ],
)
def test_the_head_follows_the_models_own_files(tmp_path, files, head, lacks_pooling):
    checkpoint = surveyed(tmp_path, files | WEIGHTS)
    assert (checkpoint.head, checkpoint.lacks_pooling) == (head, lacks_pooling)


def test_the_library_gets_no_file_that_it_does_not_need(tmp_path):
    others = ["pytorch_model.bin", "own.py", "adapter_config.json", "model.fp16.safetensors"]
    assert surveyed(tmp_path, BERT | dict.fromkeys(others, b"")).files.keys() == BERT.keys()


def test_a_file_of_weights_asks_for_its_folder(tmp_path):
    write_files(tmp_path, WEIGHTS)
    with pytest.raises(BadModel, match="Push its folder"):
        import_path(tmp_path / "model.safetensors", "m", tmp_path)
