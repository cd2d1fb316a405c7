"""LiveCodeBench stores its private tests as JSON text that is pickled, compressed and then put in base64."""

import base64
import pickletools
import re
import zlib

from offleash.grading.suites.types import UnusableTests

MOST_BYTES = 512 * 2**20
# These are the four headers that zlib writes, in base64.
_COMPRESSED = re.compile(r"e(?:A[E-H]|F[4-7]|J[w-z]|N[o-r])[A-Za-z0-9+/\n]{13,}+={0,2}")
_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP"}
_PICKLE_START = b"\x80"


def is_compressed(text: str) -> bool:
    return bool(_COMPRESSED.fullmatch(text.strip()))


def decompress(text: str) -> str:
    """A pickle is only scanned for its one string, and is never loaded."""
    try:
        stream = zlib.decompressobj()
        data = stream.decompress(base64.b64decode(text), MOST_BYTES)
        if not stream.eof:
            raise UnusableTests(f"Its compressed tests are cut short, or larger than {MOST_BYTES >> 20} MB.")
        if not data.startswith(_PICKLE_START):
            return data.decode()
        content = (each for each in pickletools.genops(data) if each[0].name not in _FRAMING)
        first, second = next(content, None), next(content, None)
    except (ValueError, zlib.error) as error:
        raise UnusableTests(f"Its compressed tests are damaged ({error}).") from None
    if first is None or second is not None or "UNICODE" not in first[0].name:
        raise UnusableTests("Its pickle holds something other than JSON text, and is not loaded.")
    return str(first[1])
