"""Finds in the text of JSON what parsers pass over: repeated keys, depth, and the sign of -0."""

import json
import re
from functools import lru_cache

import numpy as np

_SHORT_BYTES = 4096
_FEW_OCCURRENCES = 16
_NEGATIVE_ZERO = re.compile(rb"-0[^.\deE]")
_TOKEN = re.compile(rb'("[^"\\]*+(?:\\.[^"\\]*+)*+")(\s*:)?|[][{}]')
_NOT_STRUCTURE = b"0123456789+-.,eE \t\r\n"


def has_negative_zero(text: bytes) -> bool:
    """The quick parsers read -0 as the integer 0, which has no sign."""
    if len(text) <= _SHORT_BYTES:
        return bool(_NEGATIVE_ZERO.search(text))
    # The pattern stops at every minus sign, and takes nearly as long as the parser.
    codes = np.frombuffer(text, np.uint8)
    found = codes[:-2] == ord("-")
    found &= codes[1:-1] == ord("0")
    found &= codes[2:] != ord(".")
    return bool(codes[2:][found].tobytes().translate(None, b"0123456789eE"))


def check_structure(text: bytes, max_depth: int) -> None:
    """For text that has been parsed. Parsers keep one value of a repeated key, and say nothing."""
    depth = 0
    objects: list[set[str]] = []
    for token in _TOKEN.finditer(text):
        if token[2]:
            key = json.loads(token[1]) if b"\\" in token[1] else token[1][1:-1].decode()
            if key in objects[-1]:
                raise ValueError(f"the key {key[:100]!r} is given twice in one object")
            objects[-1].add(key)
        elif not token[1]:
            depth += 1 if token[0] in b"[{" else -1
            if depth > max_depth:
                raise too_deep(max_depth)
            if token[0] == b"{":
                objects.append(set())
            elif token[0] == b"}":
                objects.pop()


def is_surely_sound(text: bytes, max_depth: int) -> bool:
    """Without their numbers most requests are alike. Keys that differ then did so before, too."""
    short = len(text) <= _SHORT_BYTES and b"\\" not in text
    return short and _is_sound(text.translate(None, _NOT_STRUCTURE), max_depth)


@lru_cache(256)
def _is_sound(outline: bytes, max_depth: int) -> bool:
    try:
        check_structure(outline, max_depth)
    except ValueError:
        return False
    return True


def too_deep(max_depth: int) -> ValueError:
    return ValueError(f"it is nested too deeply, over the {max_depth} levels of --max-json-depth")


def occurrences(text: bytes, character: str) -> int:
    """Skipping from one to the next is five times as quick, while there are few."""
    at = -1
    for count in range(_FEW_OCCURRENCES):
        if (at := text.find(ord(character), at + 1)) < 0:
            return count
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(character)))
