"""Mends the invalid JSON that Kineto has been known to write."""

import json
import re

# Kineto ends an event's name with the key "pid" or with the line, whatever the name holds.
_NAME = re.compile(r'(?<="name": ")([^\n]*?)(?=",(?: "pid": |\r?\n))')
_VALID_STRING = re.compile(r'(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')
_MISSING_VALUE = re.compile(r'(?<=[^\\]": )(?:N/A|-?nan|-?inf)?(?=\s*[,}])')
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f]")


def repaired(content: bytes | memoryview) -> str:
    """`content` with stray bytes replaced, names escaped and missing values made null."""
    text = _NAME.sub(_escaped, str(content, errors="replace"))
    # Between values a space serves as well as a line break, and inside a string only the space is legal.
    return _CONTROL_CHARACTER.sub(" ", _MISSING_VALUE.sub("null", text))


def _escaped(name: re.Match[str]) -> str:
    # Further keys in the match mean that the line is laid out otherwise, and the match is more than a name.
    if _VALID_STRING.fullmatch(name[0]) or re.search(r'", ?"\w[\w ]*": ', name[0]):
        return name[0]
    return json.dumps(name[0])[1:-1]
