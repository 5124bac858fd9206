"""Tiny models with random weights, exported and compared with their libraries: `make test-export`.

They are pushed from this process, so that PyTorch is imported once.
"""

import json
import shutil

import pytest

from duolane.models.errors import BadModel
from duolane.models.importers.local import import_path
from duolane.server.cli.push import push
from tests import originals, uploads, varied
from tests.libraries import modules, sentence_transformers, timm, torch, tracing, transformers
from tests.live import NO_OPENCL, running

pytestmark = pytest.mark.slow

TEXTS, PHOTOS = varied.texts(12), varied.photos(7)
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "initializer_range": 0.3,
}
ENTITIES = {"id2label": dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))}
THINGS = {"id2label": dict(enumerate(["cat", "dog", "kite"]))}
SQUARE = {"height": 64, "width": 64}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running(tmp_path_factory.mktemp("server") / "data") as server:
        yield server


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    return tmp_path / "model"


def text_model(folder, kind, tokenizer="Bert", **config):
    blank = getattr(transformers, f"{tokenizer}Tokenizer")(model_max_length=48)
    trained = blank.train_new_from_iterator(TEXTS, 400, show_progress=False)
    trained.save_pretrained(folder)
    kind = getattr(transformers, kind)
    config |= {"vocab_size": len(trained), "pad_token_id": trained.pad_token_id}
    kind(kind.config_class(**SIZES | config)).save_pretrained(folder)


def with_modules(folder, *steps):
    encoder = modules.Transformer(str(folder))
    model = sentence_transformers.SentenceTransformer(modules=[encoder, *steps], device="cpu")
    model.save(str(folder), create_model_card=False)


def image_model(folder, kind, processor, size, **config):
    getattr(transformers, f"{processor}ImageProcessorPil")(**size).save_pretrained(folder)
    kind = getattr(transformers, kind)
    (model := kind(kind.config_class(**config))).save_pretrained(folder)
    return model


def agrees(server, folder, check, inputs, config, **options):
    """The description of the latency lane."""
    name = folder.parent.name
    (folder / "duolane.json").write_text(json.dumps(config))
    push(name, str(folder), server.url)
    assert check(server, name, str(folder), inputs, **options) < 1e-4
    return server.get(f"/models/{name}").json()["lanes"]["latency"]


def agrees_packed(server, folder, check):
    # Left to itself, the server may find ONNX Runtime faster for a model this small.
    lane = agrees(server, folder, check, TEXTS, {"backends": {"latency": "opencl"}})
    assert (lane["backend"], lane.get("nodes_on_host")) == ("opencl", 0), lane
    assert lane["max_tokens"] and not lane["unpacked_reason"], lane


def test_dense_layers_follow_the_pooling(server, folder):
    text_model(folder, "MPNetModel", "MPNet")
    poolings = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    with_modules(
        folder,
        modules.Pooling(16, poolings),
        modules.Dense(96, 12),
        modules.LayerNorm(12),
        modules.Dense(12, 8, False, torch.nn.GELU(), use_residual=True),
        modules.Normalize(),
    )
    agrees_packed(server, folder, originals.text_embeddings)


def test_a_decoder_with_modules_is_an_embedder(server, folder):
    text_model(folder, "Qwen3ForCausalLM", "Qwen2", num_key_value_heads=1, head_dim=8)
    config = (folder / "config.json").read_bytes()
    with_modules(folder, modules.Pooling(16, "lasttoken"), modules.Dense(16, 8))
    (folder / "config.json").write_bytes(config)  # which still says that it generates
    agrees_packed(server, folder, originals.text_embeddings)


def test_a_masked_language_model_is_mean_pooled(server, folder, capsys):
    text_model(folder, "BertForMaskedLM")
    agrees(server, folder, originals.text_embeddings, TEXTS, NO_OPENCL)
    assert "mean of a text's tokens" in capsys.readouterr().err


def test_a_cross_encoder_scores_pairs_and_is_the_same_when_pushed_again(server, folder):
    text_model(folder, "BertForSequenceClassification", num_labels=1)
    sentence_transformers.CrossEncoder(str(folder)).save(str(folder), create_model_card=False)
    agrees(server, folder, originals.pair_scores, TEXTS, NO_OPENCL)
    again = uploads.push(server.url, folder.parent.name, shutil.copytree(folder, f"{folder}-moved"))
    assert "version 1 is there already" in again.stdout, again.stderr
    assert "Exporting to ONNX took" in again.stderr and len(again.stderr.splitlines()) < 14


def test_shards_and_a_bare_vocabulary_give_external_data_and_a_tokenizer(
    server, folder, monkeypatch
):
    text_model(folder, "DistilBertForSequenceClassification", "DistilBert", hidden_dim=16)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="20KB")
    words = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "vocab.txt").write_text("\n".join(sorted(words, key=words.get)))
    (folder / "tokenizer.json").unlink()
    monkeypatch.setattr(tracing, "LARGEST_INLINE", 0)
    agrees(server, folder, originals.text_classes, TEXTS, NO_OPENCL)
    assert "model.onnx.data" in server.get(f"/models/{folder.parent.name}").text


def test_roberta_finds_entities(server, folder):
    text_model(folder, "RobertaForTokenClassification", "Roberta", **ENTITIES)
    agrees_packed(server, folder, originals.entities)


def test_vit_classifies(server, folder):
    sizes = SIZES | THINGS | {"image_size": 64}
    image_model(folder, "ViTForImageClassification", "ViT", {"size": SQUARE}, **sizes)
    agrees(server, folder, originals.image_classes, PHOTOS, NO_OPENCL)


def test_dinov2_embeds_at_another_size_than_its_own(server, folder):
    size = {"size": {"shortest_edge": 64}, "crop_size": 56}
    image_model(folder, "Dinov2Model", "Bit", size, **SIZES, image_size=98, patch_size=14)
    agrees(server, folder, originals.image_embeddings, PHOTOS, NO_OPENCL)


def test_clip_gives_its_half_for_pictures(server, folder):
    halves = {"text_config": SIZES, "vision_config": SIZES | {"image_size": 64}}
    image_model(folder, "CLIPModel", "CLIP", {"size": 64, "crop_size": 64}, **halves)
    agrees(server, folder, originals.image_embeddings, PHOTOS, NO_OPENCL)


def test_a_model_of_timm_gets_imagenets_labels(server, folder):
    model = timm.create_model("test_resnet")
    timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
    agrees(server, folder, originals.timm_classes, PHOTOS, NO_OPENCL)


DETECTOR = THINGS | {
    "d_model": 32,
    "num_queries": 5,
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 16),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
}


def shake(model, folder):
    """As initialised, a detector gives all its queries the same score and box."""
    with torch.no_grad():
        for weights in model.parameters():
            weights += torch.randn_like(weights) * weights[0].numel() ** -0.5 * 0.3
    model.save_pretrained(folder)


def test_detr_detects_at_any_shape_with_a_config_from_transformers_4(server, folder):
    backbone = transformers.TimmBackboneConfig(backbone="test_resnet", out_indices=[1])
    size = {"size": {"shortest_edge": 64, "longest_edge": 100}}
    kind = "DetrForObjectDetection"
    shake(image_model(folder, kind, "Detr", size, backbone_config=backbone, **DETECTOR), folder)
    older = shutil.copytree(folder, folder.with_name("older"))
    config = json.loads((folder / "config.json").read_text()) | {
        "backbone_config": None,
        "backbone": "test_resnet",
        "backbone_kwargs": {"in_chans": 3, "out_indices": [1]},
        "use_pretrained_backbone": True,
    }
    (older / "config.json").write_text(json.dumps(config))
    (older / "duolane.json").write_text(json.dumps(NO_OPENCL))
    push("detr", str(older), server.url)
    assert originals.boxes(server, "detr", str(folder), PHOTOS, threshold=0.1) < 1e-4


def test_rt_detr_detects(server, folder):
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic", out_indices=[1, 2]
    )
    config = DETECTOR | {
        "backbone_config": backbone,
        "encoder_hidden_dim": 32,
        "encoder_in_channels": [8, 8],
        "decoder_in_channels": [32, 32],
        "feat_strides": [4, 8],
        "encode_proj_layers": [1],
        "num_feature_levels": 2,
    }
    kind = "RTDetrForObjectDetection"
    shake(image_model(folder, kind, "RTDetr", {"size": SQUARE}, **config), folder)
    agrees(server, folder, originals.boxes, PHOTOS, NO_OPENCL, threshold=0.01)


def test_a_head_without_weights_is_refused(folder):
    text_model(folder, "BertModel")
    config = (folder / "config.json").read_text()
    (folder / "config.json").write_text(config.replace("BertModel", "BertForTokenClassification"))
    with pytest.raises(BadModel, match=r"lacks 2 weights .* classifier\.bias"):
        import_path(folder, "m", folder.parent)


def test_an_export_that_differs_from_its_original_is_refused(folder, monkeypatch):
    def write_then_change(network, file, write=tracing.write_onnx):
        write(network, file)
        network.model.classifier[1].bias.data += 0.1

    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    image_model(folder, "ResNetForImageClassification", "ConvNext", {"size": 32}, **sizes)
    monkeypatch.setattr(tracing, "write_onnx", write_then_change)
    with pytest.raises(BadModel, match=r"differs from the original on \[2, 3, 32, 32\]"):
        import_path(folder, "m", folder.parent)
