"""Compares what a server answers with what a model's own library does.

Each check takes the model's name on the server and its folder or hub name, and gives the largest
difference in an embedding or a score. Labels, entities and boxes must be the same.
"""

import io

import numpy as np
from PIL import Image

from tests.libraries import (
    load_image,
    pillow_processor,
    sentence_transformers,
    timm,
    torch,
    transformers,
)

BOX_PIXELS = 0.05  # the server rounds to a hundredth
_AT_ONCE = 5


def _results(server, name, key, items, **params):
    """Every other group goes to the other lane."""
    results = []
    for number, start in enumerate(range(0, len(items), _AT_ONCE)):
        group = items[start : start + _AT_ONCE]
        groups = [[item] for item in group] if number % 2 else [group]
        params["mode"] = "latency" if number % 2 else "throughput"
        for each in groups:
            files = [("image", item) for item in each]
            body = {"files": files} if key == "image" else {"json": {key: each}}
            response = server.post(f"/models/{name}/predict", params=params, **body)
            assert response.status_code == 200, response.text
            results += response.json()["results"]
    assert len(results) == len(items)
    return results


def _opened(photo):
    return load_image(Image.open(io.BytesIO(photo)))


def _embedding_gap(results, expected):
    actual = np.array([result["embedding"] for result in results])
    assert actual.shape == np.shape(expected)
    return float(np.abs(actual - expected).max())


def _score_gap(found, wanted, *keys):
    actual, expected = ([[each[k] for k in keys] for each in side] for side in (found, wanted))
    assert actual == expected, (actual, expected)
    gaps = (abs(a["score"] - float(b["score"])) for a, b in zip(found, wanted, strict=True))
    return max(gaps, default=0)


def _class_gap(results, expected):
    pairs = zip(results, expected, strict=True)
    return max(_score_gap(result["classes"], wanted, "label") for result, wanted in pairs)


def text_embeddings(server, name, source, texts):
    model = sentence_transformers.SentenceTransformer(source, device="cpu")
    return _embedding_gap(_results(server, name, "text", texts), model.encode(texts, batch_size=4))


def pair_scores(server, name, source, texts):
    pairs = [[query[:60], passage] for query, passage in zip(texts[::-1], texts, strict=True)]
    pairs += [[text[:40], text] for text in texts[::5]]  # which match
    expected = sentence_transformers.CrossEncoder(source, device="cpu").predict(pairs, batch_size=4)
    actual = [result["classes"][0]["score"] for result in _results(server, name, "pairs", pairs)]
    return float(np.abs(actual - expected).max())


def text_classes(server, name, source, texts):
    pipe = transformers.pipeline("text-classification", source, device="cpu")
    return _class_gap(_results(server, name, "text", texts), pipe(texts, top_k=5, truncation=True))


def _without_spaces(text, entities):
    """RoBERTa has tokens for spaces. The server starts and ends an entity at a visible one."""
    for entity in entities:
        whole = text[entity["start"] : entity["end"]]
        if words := whole.strip():
            start = entity["start"] + whole.index(words)
            place = {"start": start, "end": start + len(words)}
            yield entity | place | {"label": entity["entity_group"]}


def entities(server, name, source, texts):
    pipe = transformers.pipeline("ner", source, device="cpu", aggregation_strategy="simple")
    expected = [list(_without_spaces(*each)) for each in zip(texts, pipe(texts), strict=True)]
    assert sum(map(len, expected)) >= len(texts) / 2
    pairs = zip(_results(server, name, "text", texts), expected, strict=True)
    return max(_score_gap(got["entities"], want, "label", "start", "end") for got, want in pairs)


def image_classes(server, name, source, photos):
    options = {"device": "cpu", "image_processor": pillow_processor(source)}
    pipe = transformers.pipeline("image-classification", source, **options)
    expected = [pipe(_opened(photo), top_k=5) for photo in photos]
    return _class_gap(_results(server, name, "image", photos), expected)


def timm_classes(server, name, source, photos):
    place = "local-dir" if source.startswith("/") else "hf-hub"
    model = timm.create_model(f"{place}:{source}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    labels, expected = timm.data.ImageNetInfo().label_descriptions(), []
    for photo in photos:
        with torch.no_grad():
            best = model(transform(_opened(photo))[None])[0].softmax(0).topk(5)
        expected.append([{"label": labels[i], "score": s} for s, i in zip(*best, strict=True)])
    return _class_gap(_results(server, name, "image", photos), expected)


def image_embeddings(server, name, source, photos):
    model, processor = transformers.AutoModel.from_pretrained(source), pillow_processor(source)
    embed = getattr(model, "get_image_features", model)
    with torch.no_grad():
        pixels = (processor(_opened(photo), return_tensors="pt") for photo in photos)
        expected = [embed(**each).pooler_output.flatten().numpy() for each in pixels]
    return _embedding_gap(_results(server, name, "image", photos), expected)


def boxes(server, name, source, photos, threshold=0.5):
    model = transformers.AutoModelForObjectDetection.from_pretrained(source)
    processor, largest, count = pillow_processor(source), 0, 0
    results = _results(server, name, "image", photos, threshold=threshold)
    for photo, result in zip(map(_opened, photos), results, strict=True):
        with torch.no_grad():
            outputs = model(**processor(photo, return_tensors="pt"))
        [wanted] = processor.post_process_object_detection(outputs, threshold, [photo.size[::-1]])
        left = list(result["detections"])
        assert len(left) == len(wanted["scores"])
        count += len(left)
        # Scores that are almost equal may come in either order, so boxes are matched by place.
        for score, index, box in zip(
            *(wanted[k] for k in ("scores", "labels", "boxes")), strict=True
        ):
            alike = [each for each in left if each["label"] == model.config.id2label[int(index)]]
            gaps = [np.abs(box.numpy() - each["box"]).max() for each in alike]
            assert gaps and min(gaps) < BOX_PIXELS, (box, alike)
            left.remove(nearest := alike[np.argmin(gaps)])
            largest = max(largest, abs(nearest["score"] - float(score)))
    assert count >= len(photos) / 2
    return largest
