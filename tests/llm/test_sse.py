import itertools
import random
import re

import pytest

from kbench.llm.engines.sse import EventParser


@pytest.mark.parametrize("seed", range(100))
def test_events_are_the_same_however_the_bytes_are_split(seed):
    draw = random.Random(seed)
    events = [
        ["x" + "".join(draw.choices("a :語🙂\u2028\x0b\x85", k=draw.randrange(6))) for _ in range(draw.randint(1, 3))]
        for _ in range(5)
    ]
    lines = [
        line
        for data in events
        for line in (
            *draw.sample([": hello", "id: 1"], draw.randrange(2)),
            *(draw.choice(["data:", "data: "]) + d for d in data),
            "",
        )
    ]
    newline = draw.choice(["\n", "\r\n", "\r"])
    stream = (newline.join(lines) + newline).encode()
    cuts = [0, *sorted(draw.sample(range(1, len(stream)), draw.randrange(len(stream)))), len(stream)]
    if seed % 2:  # as servers write them: a line or an event at a time
        ends = [line.end() for line in re.finditer(rb"[\r\n]+", stream)]
        cuts = [0, *(end for end in ends[:-1] if draw.random() < 0.8), len(stream)]
    parser = EventParser()
    found = [event for start, end in itertools.pairwise(cuts) for event in parser.feed(stream[start:end])]
    assert found == [("\n".join(data).encode(), False) for data in events]
    assert parser.close() == []


@pytest.mark.parametrize("ending", [b"", b"\n", b"\r", b"\r\n"])
def test_the_event_that_a_stream_ends_in(ending):
    parser = EventParser()
    assert parser.feed(b"data: last" + ending) == []
    assert parser.close() == [(b"last", False)]
