"""Compiles KServe's inference.proto into the descriptors that the server loads. It needs the extra `test`."""

import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parent.parent / "ovserve/protocols/kserve/inference.proto"


def compile_to(target: Path) -> None:
    flags = (f"--proto_path={SOURCE.parent}", f"--descriptor_set_out={target}")
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags, SOURCE.name], check=True)


if __name__ == "__main__":
    compile_to(SOURCE.with_suffix(".binpb"))
