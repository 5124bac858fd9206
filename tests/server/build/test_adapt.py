"""Models that are changed on their way to the engines, against ONNX Runtime and NumPy."""

import subprocess

import numpy as np
import onnx
import pytest
from onnx import helper, parser

from duolane.backends.catalog import Catalog
from duolane.backends.ort.adapt import adapt
from duolane.backends.ort.session import open_session
from duolane.models.config import ModelConfig
from duolane.models.errors import BadConfig, BadModel
from duolane.models.onnx_file import describe_model, read_model
from duolane.server.build.jobs.examine import examine
from duolane.server.build.messages import Examine
from tests.live import DUOLANE
from tests.onnx_models import mlp, model, normal

NEWEST = onnx.defs.onnx_opset_version()
RELU = "(float[2] x) => (float[2] y) { y = Relu(x) }"


def stamped(text, opset, ir=onnx.IR_VERSION):
    return parser.parse_model(f'<ir_version: {ir}, opset_import: ["": {opset}]> m {text}')


@pytest.fixture
def adapted(tmp_path):
    def adapted(proto, **config):
        onnx.save(proto, file := tmp_path / "given.onnx")
        return adapt(read_model(file), file, ModelConfig.model_validate(config), tmp_path)

    return adapted


def run(file, **inputs):
    return open_session(file, threads=1).run(None, inputs)


def test_a_model_that_needs_no_change_is_not_copied(adapted):
    assert adapted(model(RELU), outputs=["y"], reshape={"x": {"dims": [1]}}).name == "given.onnx"


@pytest.mark.parametrize(
    ("opset", "ir"), [(NEWEST, onnx.IR_VERSION), (17, onnx.IR_VERSION + 1), (NEWEST, 10**9)]
)
def test_a_model_that_is_only_stamped_as_new_is_served(adapted, opset, ir):
    assert run(adapted(stamped(RELU, opset, ir)), x=np.float32([-1, 2]))[0].tolist() == [0, 2]


def test_a_revised_operator_is_served_where_onnx_converts_it_unchanged(adapted):
    gemm = "(float[1, 2] x) => (float[1, 1] y) { y = Gemm <alpha = 2.0, transB = 1> (x, x) }"
    assert run(adapted(stamped(gemm, NEWEST)), x=np.float32([[1, 2]]))[0].tolist() == [[10]]


@pytest.mark.parametrize("opset", range(22, NEWEST + 1))
def test_an_operator_is_served_even_if_its_latest_revision_has_no_kernel(tmp_path, opset):
    text = """(float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y) <float step = {0.5}> {
        q = QuantizeLinear(x, step) r = DequantizeLinear(q, step) y = GlobalLpPool(r) }"""
    onnx.save(stamped(text, opset), file := tmp_path / "given.onnx")
    found = examine(Examine(str(file), "{}", None), tmp_path, Catalog(1, tmp_path))
    served = tmp_path / (found.adapted or file)
    assert run(served, x=np.float32([[[[3.1, 4.1], [0, 0]]]]))[0].item() == 5


def test_an_opset_that_nothing_here_knows_is_refused_with_a_line_that_works(adapted):
    proto = stamped(RELU, NEWEST + 1)
    with pytest.raises(BadModel, match="Relu") as refusal:
        adapted(proto)
    mended = eval(str(refusal.value).split("`")[1], {"onnx": onnx, "graph": proto.graph})
    assert run(adapted(mended), x=np.float32([-1, 2]))[0].tolist() == [0, 2]


def test_an_operator_that_onnx_runtime_lacks_is_named(adapted):
    try:
        open_session(stamped(RELU, NEWEST).SerializeToString(), threads=1)
        pytest.skip("ONNX Runtime reads the newest operator set")
    except BadModel:
        schemas = onnx.defs.get_all_schemas_with_history()
    names = {each.name for each in schemas} - {s.name for s in schemas if s.since_version < NEWEST}
    with pytest.raises(BadModel, match=f"{min(names)}.*make_opsetid"):
        adapted(stamped(RELU.replace("Relu", min(names)), NEWEST))


def test_a_new_ir_version_with_unknown_fields_is_refused(adapted):
    proto = stamped(RELU, 17, onnx.IR_VERSION + 1)
    proto.graph.node[0].MergeFromString(b"\xf8\x3f\x01")  # field 1023
    with pytest.raises(BadModel, match="ir_version="):
        adapted(proto)


@pytest.mark.parametrize("locale", [None, "en_US", "de_DE.UTF-8", "en-US"])
def test_letters_change_case_without_an_installed_locale(adapted, locale):
    proto = model(
        '(string[N] x) => (string[M] y) { y = StringNormalizer <case_change_action = "LOWER", '
        'stopwords = ["ÜBER"]> (x) }'
    )
    if locale:
        proto.graph.node[0].attribute.append(helper.make_attribute("locale", locale))
    words = np.array(["É", "über", "ЖΣ"], object)
    assert run(adapted(proto), x=words)[0].tolist() == ["é", "ж\N{GREEK SMALL LETTER SIGMA}"]


def test_a_turkish_locale_is_left_alone_since_its_cases_differ(adapted):
    text = '(string[N] x) => (string[M] y) { y = StringNormalizer <locale = "tr_TR.UTF-8"> (x) }'
    assert adapted(model(text)).name == "given.onnx"


@pytest.mark.parametrize(("opset", "ir"), [(7, 3), (17, 8)])
@pytest.mark.parametrize(
    ("own", "dims", "sent", "inside"),
    [
        ("[1, 4]", [4], (4,), (1, 4)),
        ("[N]", [-1, 1], (5, 1), (5,)),
        ("[N, 2, 3]", [-1, 6], (2, 6), (2, 2, 3)),
        ("[N, 8, M, 1, 6]", [-1, 2, 4, -1, 6], (3, 2, 4, 5, 6), (3, 8, 5, 1, 6)),
    ],
)
def test_inputs_and_outputs_are_reshaped(adapted, own, dims, sent, inside, opset, ir):
    body = "{ y = Neg(x) z = Add(x, y) inside = Shape(x) }"
    text = f"(float{own} x) => (float{own} y, float{own} z, int64[R] inside) {body}"
    shape = [int(size) if size.isdecimal() else -1 for size in own[1:-1].split(", ")]
    reshape = {name: {"dims": dims, "shape": shape} for name in "xy"}
    file = adapted(stamped(text, opset, ir), reshape=reshape)
    spec = describe_model(read_model(file))
    assert spec.inputs[0].shape == spec.outputs[0].shape == tuple(dims)
    y, z, seen = run(file, x=(x := normal(*sent)))
    assert np.array_equal(y, -x) and z.shape == tuple(seen) == inside
    assert adapted(read_model(file), reshape=reshape).name == "given.onnx"  # as a variant is


def test_a_branch_sees_the_reshaped_input_and_a_scalar_may_be_a_list_of_one(adapted):
    proto = model("""(float[1, 2] x, bool c) => (float y) { y = If(c) <
        then_branch = a () => (float most) { most = ReduceMax <axes = [0, 1], keepdims = 0> (x) },
        else_branch = b () => (float sum) { sum = ReduceSum <keepdims = 0> (x) }> }""")
    reshape = {"x": {"dims": [2], "shape": [1, 2]}, "c": {"dims": [1]}, "y": {"dims": [1]}}
    file = adapted(proto, reshape=reshape)
    answers = [run(file, x=np.float32([1, 2]), c=np.array([c]))[0].tolist() for c in (True, False)]
    assert answers == [[2], [3]]


@pytest.mark.parametrize(
    ("config", "mention"),
    [
        ({"reshape": {"q": {"dims": [2], "shape": [1, 2]}}}, "'q'"),
        ({"reshape": {"x": {"dims": [3], "shape": [1, 3]}}}, r"\[1, 3\], but it has \[2\]"),
        ({"outputs": ["q"]}, "'q'"),
    ],
)
def test_a_config_that_does_not_suit_the_model_says_where(adapted, config, mention):
    with pytest.raises(BadConfig, match=mention):
        adapted(model(RELU), **config)


def test_an_input_keeps_its_default_value_when_it_is_reshaped(adapted):
    proto = model("(float[2] x, float k = {3}) => (float[2] y) { y = Mul(x, k) }")
    file, x = adapted(proto, reshape={"k": {"dims": [1]}}), np.float32([1, 2])
    assert run(file, x=x)[0].tolist() == [3, 6]
    assert run(file, x=x, k=np.float32([5]))[0].tolist() == [5, 10]


@pytest.mark.slow
def test_the_commands_that_read_a_file_adapt_it_too(tmp_path):
    proto = mlp(16, 16)
    proto.opset_import[0].version = NEWEST
    onnx.save(proto, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", normal(32, 16))
    quantize = "quantize", "m.onnx", "x.npy", "--output", "q.onnx", "--max-error", "1"
    for arguments in (("inspect", "m.onnx"), quantize):
        ended = subprocess.run([DUOLANE, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
