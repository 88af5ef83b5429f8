"""The standard streams, when they are pipes or files."""

import codecs
import errno
import io
import os
import sys

from ovserve.errors import RequestError
from ovserve.system import posix

_BYTE_ORDER_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def prepare_streams() -> None:
    """On Windows, Python would give them a code page that lacks most of Unicode."""
    encoding = "utf-8" if posix.WINDOWS and not os.environ.get("PYTHONIOENCODING") else None
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="backslashreplace")  # a model may write what the locale can't
    if encoding and isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding=encoding)


def read_input() -> str:
    """Notepad and PowerShell name their encoding with a byte-order mark."""
    data = sys.stdin.buffer.read()
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), sys.stdin.encoding)
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeError as error:
        remedy = "save it as UTF-8, or name its encoding in PYTHONIOENCODING"
        raise RequestError(f"Standard input is not {encoding.upper()} text; {remedy}.") from error


def reader_has_left(error: Exception) -> bool:
    """If so, what is still to be written goes nowhere. Windows calls a broken pipe an invalid argument."""
    if not isinstance(error, OSError) or error.errno not in (errno.EPIPE, errno.EINVAL):
        return False
    try:
        print(flush=True)  # the error may have come from elsewhere
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return True
    return isinstance(error, BrokenPipeError)
