"""Server-sent events, from bytes that may be split anywhere. An event may have any length."""

import codecs
import re

_ONE_WHOLE_EVENT = re.compile(rb"data: ?+([^\r\n]++)\n\n")  # nearly every read


class EventParser:
    def __init__(self) -> None:
        self._line_pieces: list[bytes] = []
        self._data_lines: list[bytes] = []
        self._is_error = False
        self._after_carriage_return = False

    def feed(self, received: bytes) -> list[tuple[bytes, bool]]:
        """The events that `received` completes: the data of each, and whether it is marked as an error."""
        at_start = not (self._line_pieces or self._data_lines or self._is_error or self._after_carriage_return)
        if at_start and (whole := _ONE_WHOLE_EVENT.fullmatch(received)):
            return [(whole[1], False)]
        if self._after_carriage_return:
            received = received.removeprefix(b"\n")
        self._after_carriage_return = received.endswith(b"\r")
        events = []
        for piece in received.splitlines(keepends=True):
            line = piece.rstrip(b"\r\n")
            if len(line) == len(piece):
                self._line_pieces.append(piece)
                break
            if self._line_pieces:
                line = b"".join([*self._line_pieces, line])
                self._line_pieces.clear()
            if line:
                self._add_field(line)
                continue
            if (data := b"\n".join(self._data_lines)) or self._is_error:
                events.append((data, self._is_error))
            self._data_lines.clear()
            self._is_error = False
        return events

    def close(self) -> list[tuple[bytes, bool]]:
        """The event that the stream ended in, if any. It may be cut short."""
        return self.feed(b"\r\r")

    def _add_field(self, line: bytes) -> None:
        name, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            self._data_lines.append(value)
        elif name == b"event":
            self._is_error = value == b"error"
        elif name == b"error":  # no field of the standard, but llama.cpp has sent it
            self._data_lines.append(value)
            self._is_error = True
