"""A client that openapi-python-client generates. The generator needs an older httpx than ours."""

import importlib
import os
import subprocess
from pathlib import Path

import pytest

from duolane.server.demo import PHOTO
from tests.quantizing import tiny_resnet

BIN = Path(__file__).parents[4] / "build/openapi-client/bin"


@pytest.mark.skipif(not BIN.exists(), reason="no generator is installed: run `make openapi-client`")
def test_a_generated_client_uploads_a_model_and_reads_a_typed_prediction(
    server, tmp_path, monkeypatch
):
    (tmp_path / "openapi.json").write_bytes(server.get("/openapi.json").content)
    command = [BIN / "openapi-python-client", "generate", "--path", "openapi.json"]
    command += ["--meta", "none", "--output-path", "generated", "--fail-on-warning"]
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    generated, models, types, upload, configure, predict = (
        importlib.import_module(f"generated{name}")
        for name in (
            *("", ".models", ".types", ".api.models.upload_a_model"),
            *(".api.models.change_the_config", ".api.inference.predict"),
        )
    )

    with generated.Client(server.url, httpx_args={"trust_env": False}) as client:
        config = models.ModelConfig(
            image=models.ImageConfig(mean=0.5),
            backends=models.Backends(latency=models.BackendsLatency.ONNXRUNTIME),
        )
        file = types.File(tiny_resnet().SerializeToString(), "model.onnx")
        made = upload.sync("generated", client=client, body=models.UploadForm(file, config))
        assert (made.version, made.state, made.config.image.mean) == (1, "ready", 0.5)
        changed = configure.sync(
            "generated", client=client, body=models.ModelConfig(labels=[*"abcd"])
        )
        assert (changed.task, changed.config.backends.latency) == ("classification", "onnxruntime")

        photo = models.PredictForm(types.File(PHOTO.read_bytes(), "cat.jpg"))
        answer = predict.sync("generated", client=client, body=photo, top_k=2)
        assert isinstance(answer, models.Prediction) and answer.served.total_ms > 0
        [result] = answer.results
        assert isinstance(result, models.ClassesResult)
        assert [each.label for each in result.classes] == ["abcd"[c.index] for c in result.classes]
        assert len(result.classes) == 2

        refusal = predict.sync("generated", client=client, body=photo, deadline_ms=0.001)
        assert isinstance(refusal, models.Error422) and refusal.fastest_ms > 0.001
