"""Each framework's models, made in an environment of its own: `make frameworks` runs these."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.live import DUOLANE
from tests.onnx_models import npy
from tests.uploads import push

ROOT = Path(__file__).parents[3]
TINY = ROOT.parent / "shared" / "data" / "models" / "mlperf-tiny"

# What the reader of docs/models.md has before its recipe, and how that model answers for `x`.
MODELS = {
    "PyTorch": (
        "import torch; from torch import nn\n"
        "model = nn.Sequential(nn.Conv2d(3, 16, 3, 4), nn.BatchNorm2d(16), nn.ReLU(),"
        " nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5))\n"
        "x = np.random.rand(3, 3, 224, 224).astype('f')",
        "model(torch.tensor(x)).detach()",
    ),
    "TensorFlow": (
        "import keras; from keras import layers\n"
        "model = keras.Sequential([keras.Input((16, 16, 3)), layers.Conv2D(8, 3), layers.ReLU(),"
        " layers.GlobalAveragePooling2D(), layers.Dense(5)])\n"
        "x = np.random.rand(3, 16, 16, 3).astype('f')",
        "model(x)",
    ),
    "Chainer": (
        "import chainer, chainer.functions as F, chainer.links as L\n"
        "model = chainer.Sequential(L.Convolution2D(3, 8, 3, 4), F.relu, L.Linear(None, 5))\n"
        "x = np.random.rand(1, 3, 224, 224).astype('f')",
        "model(x).array",
    ),
    "scikit-learn": (
        "from sklearn import datasets, linear_model\n"
        "X, y = datasets.load_iris(return_X_y=True)\n"
        "model = linear_model.LogisticRegression(max_iter=999).fit(X, y)\n"
        "x = X[::50].astype('f')",
        "model.predict_proba(x)",
    ),
}


@pytest.fixture
def environment(request):
    def environment(framework):
        if not request.config.getoption("--frameworks"):
            pytest.skip("needs heavy installs: run `make frameworks`")
        return ROOT / "tests" / ".frameworks" / framework.lower() / "bin"

    return environment


def run_recipe(framework, programs, folder):
    """The inputs, and the outputs that the framework itself gives."""
    page = (ROOT / "docs" / "models.md").read_text()
    recipe = re.search(rf"### {framework}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    before, answer = MODELS[framework]
    script = f"import numpy as np\n{before}\n{recipe}\nnp.savez('run.npz', x=x, y={answer})"
    subprocess.run([programs / "python", "-c", script], cwd=folder, check=True)
    with np.load(folder / "run.npz") as run:
        return run["x"], run["y"]


def served(server, name, source, x, command=DUOLANE):
    done = push(server.url, name, source, command=command)
    assert done.returncode == 0, done.stderr
    print(done.stderr, done.stdout)
    return list(server.answer(name, npy(x))["outputs"].values())[-1]


@pytest.mark.parametrize("framework", ["PyTorch", "Chainer", "scikit-learn"])
def test_an_export_recipe_gives_a_model_that_answers_alike(
    environment, server, tmp_path, framework
):
    x, expected = run_recipe(framework, environment(framework), tmp_path)
    answer = served(server, framework, tmp_path / "model.onnx", x)
    if framework == "scikit-learn":
        answer = [list(row.values()) for row in answer]
    np.testing.assert_allclose(answer, expected, atol=1e-5)
    batching = server.get(f"/models/{framework}").json()["batching"]
    assert batching["enabled"] == (len(x) > 1), batching


@pytest.mark.parametrize("file", ["saved_model", "model.keras"])
def test_a_tensorflow_model_is_converted_on_the_way(environment, server, tmp_path, file):
    programs = environment("TensorFlow")
    x, expected = run_recipe("TensorFlow", programs, tmp_path)
    answer = served(server, file, tmp_path / file, x, programs / "duolane")
    np.testing.assert_allclose(answer, expected, atol=1e-5)


@pytest.mark.skipif(not TINY.exists(), reason="shared/data/models is absent")
def test_one_trained_network_answers_alike_from_keras_and_from_tflite(environment, server):
    command = environment("TensorFlow") / "duolane"
    x = np.random.default_rng(0).uniform(100, 150, (1, 32, 32, 3)).astype(np.float32)
    names = ("pretrainedResnet.h5", "pretrainedResnet.tflite")
    keras, tflite = (served(server, name, TINY / name, x, command) for name in names)
    np.testing.assert_allclose(keras, tflite, atol=1e-4)
