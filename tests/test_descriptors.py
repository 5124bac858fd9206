import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

ROOT = Path(__file__).parents[1]
PROTOS = [path for folder in ("server", "models") for path in (ROOT / folder).rglob("*.proto")]


@pytest.mark.parametrize("proto", PROTOS, ids=lambda path: path.name)
def test_a_committed_descriptor_set_matches_its_proto(proto, tmp_path):
    fresh = tmp_path / "fresh.binpb"
    flags = f"--proto_path={proto.parent}", f"--descriptor_set_out={fresh}"
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags, proto], check=True)
    committed, compiled = (
        FileDescriptorSet.FromString(path.read_bytes())
        for path in (proto.with_suffix(".binpb"), fresh)
    )
    assert committed == compiled, "Run `make descriptors`."
