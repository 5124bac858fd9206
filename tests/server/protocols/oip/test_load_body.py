import base64
import json
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from duolane.models.errors import BadInput, TooLarge
from duolane.models.registry.store.staging import StagedFile
from duolane.server.protocols.oip.load_body import LoadBody

# As PHP, .NET and Gson escape base64.
ESCAPES = [{}, {"/": "\\/"}, {"+": "\\u002B", "=": "\\u003d"}]


def read(folder, body, piece_bytes):
    with ExitStack() as stack:
        load = LoadBody(lambda: stack.enter_context(StagedFile(folder)))
        for start in range(0, len(body), piece_bytes):
            load.write(body[start : start + piece_bytes])
        return json.loads(load.finish()), [file.path.read_bytes() for file in load.files]


@settings(max_examples=60)
@given(
    st.dictionaries(st.text(max_size=5), st.binary(max_size=40), max_size=3),
    st.sampled_from(["", "file:", '{"file:x": "\\"}', "猫"]),
    st.sampled_from(ESCAPES),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]),
    st.integers(1, 50),
)
def test_files_are_found_however_the_body_is_written_or_cut(
    tmp_path_factory, files, config, escapes, encoding, piece_bytes
):
    members = [f'"config": {json.dumps(config, ensure_ascii=False)}']
    for name, data in files.items():
        digits = base64.b64encode(data).decode().translate(str.maketrans(escapes))
        members.append(f'{json.dumps(f"file:{name}")} :\r\n "{digits}"')
    body = f'{{"parameters": {{{", ".join(members)}}}}}'.encode(encoding)
    rest, found = read(tmp_path_factory.getbasetemp(), body, piece_bytes)
    places = {f"file:{name}": str(place) for place, name in enumerate(files)}
    assert (rest, found) == ({"parameters": {"config": config, **places}}, list(files.values()))


@pytest.mark.parametrize("digits", ["abc", "ab!d", "YQ==YQ==", "é", "\\x"])
@pytest.mark.parametrize("piece_bytes", [1, 99])
def test_bad_base64_names_its_file(tmp_path, digits, piece_bytes):
    with pytest.raises(BadInput, match=r"'file:a'.*base64"):
        read(tmp_path, f'{{"file:a": "{digits}"}}'.encode(), piece_bytes)


def test_what_is_kept_in_memory_is_bounded(tmp_path):
    with pytest.raises(TooLarge, match="Beside its files"):
        read(tmp_path, b'{"config": "%b"}' % (b"a" * (17 << 20)), 1 << 20)
