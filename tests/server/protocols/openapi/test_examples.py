"""Every example of /docs, from top to bottom, on the demo. Each answer must fit its schema."""

import pytest

from tests.api_document import ApiDocument, upload_text_model
from tests.chats import upload_talker
from tests.live import NO_OPENCL, eventually, running
from tests.onnx_models import model, normal, scale
from tests.quantizing import pictures
from tests.uploads import with_external_data, zipped

# The files that a visitor would choose.
FILES = {"model": scale(3).SerializeToString(), "samples": zipped(pictures(8))}
MODEL_FOR = {"tensors": "double", "texts": "minilm", "pairs": "reranker"}


class Visitor:
    def __init__(self, server):
        self.server, self.api = server, ApiDocument(server)

    def run(self, id, params=None, /, **in_path):
        """Send each of the operation's examples, and give the last answer."""
        operation = self.api.operations[id]
        given = {
            each["name"]: each["example"] for each in operation["parameters"] if "example" in each
        }
        content = operation.get("requestBody", {}).get("content", {})
        bodies = []
        if as_json := content.get("application/json"):
            for key, example in as_json["examples"].items():
                # An example that needs another model says so.
                other = {"name": MODEL_FOR[key]} if key in MODEL_FOR else {}
                assert not other or "It needs" in example["description"]
                bodies.append(({"json": example["value"]}, other))
        if (form := content.get("multipart/form-data")) and id.startswith(("upload", "quantize")):
            fields = self.api.schemas[form["schema"]["$ref"].rpartition("/")[2]]["required"]
            bodies.append(({"files": {key: FILES[key] for key in fields}}, {}))
        for body, other in bodies or [({}, {})]:
            path = operation["path"].format(**given | other | in_path)
            response = self.server.request(operation["method"], path, params=params, **body)
            answer = self.api.check(id, response)
        return answer


@pytest.mark.slow
def test_every_example_runs_on_the_demo_and_is_answered_as_the_schema_says(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    flags = ("--demo", "--opencl-device", "none")
    with running(tmp_path / "data", *flags, env=offline) as server:
        visitor = Visitor(server)
        api, run = visitor.api, visitor.run

        # What the examples that cannot run on the demo alone say that they need.
        run("repository_load")
        upload_text_model(server, "minilm", "N, L, 3", {"text": {"pooling": "mean"}})
        upload_text_model(server, "reranker", "N, 1", {"labels": ["relevant"]})
        upload_talker(server, "chat")
        weighted = model("(float[N, 3] x) => (float[N, 3] y) { y = Mul(x, w) }", w=normal(3))
        graph, weights = with_external_data(weighted)
        server.upload("parts", zipped({"model.onnx": graph, "weights.bin": weights}), NO_OPENCL)

        upload = None
        for id in api.operations:
            if id == "upload_in_the_background":
                files = {"model": scale(4).SerializeToString()}
                with server.throughput_lane_held():  # so that it is not too late to cancel
                    upload = api.check(id, server.post("/models/my-model/uploads", files=files))
                    run("describe_an_upload", id=upload["id"])
                    run("cancel_an_upload", id=upload["id"])
                path = f"/models/my-model/uploads/{run(id)['id']}"
                eventually(lambda path=path: server.get(path).json()["state"] == "ready")
            elif id in ("describe_an_upload", "cancel_an_upload", "forget_an_upload"):
                run(id, id=upload["id"])
            elif id.startswith("cancel_quantizing"):
                run(id.replace("cancel_quantizing", "quantize_a_model"), {"wait": "none"})
                run(id)
            elif id == "download_a_file_beside_the_model":
                run(id, name="parts", file="weights.bin")
            else:
                run(id)
