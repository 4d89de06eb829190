"""The endless supply of prompts. No two start alike, in one run or across runs, so no prefix cache can answer."""

import hashlib
import itertools
import random
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from kbench.llm.datasets import DatasetRow
from kbench.llm.exchange import Prompt
from kbench.results.result import Params

DEFAULT_OUTPUT_TOKENS = 128
DEFAULT_WORDS = 32
_TAG_DIGITS = 8
_VARIANTS = 1000
# A chat model and a base model must both want to go on until they are stopped.
_TASK = "- write a very long story about these. Once upon a time"
MIN_WORDS = len(_TASK.split()) + 1
_NOUNS = (  # noqa: SIM905
    "air animal bank bed bird boat book box bread bridge car castle cat child city cloud dog door dream earth "
    "farm field fire fish forest friend game garden glass gold hill horse house island key king lake letter light "
    "map market moon mountain music night ocean paper rain river road school ship snow song star stone storm sun "
    "table town train tree water wind"
).split()


@dataclass(frozen=True, kw_only=True)
class Prompts:
    """Cycles through `rows`. Without rows, it generates prompts of `words` words."""

    rows: Sequence[DatasetRow] = ()
    words: int = DEFAULT_WORDS
    output_tokens: int | None = None  # overrides the rows' own lengths
    exact: bool = False

    def __iter__(self) -> Iterator[Prompt]:
        # Never seeded: a second run with the same prompts would be answered from the server's cache.
        numbers = itertools.count(random.SystemRandom().randrange(10**_TAG_DIGITS))
        return map(self._prompt, numbers, itertools.cycle(self.rows) if self.rows else _made_up(self.words))

    def params(self) -> Params:
        lengths = {self._length_of(row) for row in self.rows or [DatasetRow("")]}
        params: Params = {"output_tokens": lengths.pop() if len(lengths) == 1 else "dataset"}
        if not self.rows:
            return {**params, "prompt_words": self.words}
        return {**params, "prompts": digest(self.rows), "exact_prompts": self.exact}

    def _length_of(self, row: DatasetRow) -> int:
        return self.output_tokens or row.output_tokens or DEFAULT_OUTPUT_TOKENS

    def _prompt(self, number: int, row: DatasetRow) -> Prompt:
        tag = f"{number:0{_TAG_DIGITS}}"[::-1][:_TAG_DIGITS]  # the digit that changes comes first
        return Prompt(row.prompt if self.exact else f"{tag} {row.prompt}", self._length_of(row))


def _made_up(words: int) -> Iterator[DatasetRow]:
    """Slices of one text that is drawn beforehand, so that a long prompt does not delay its send."""
    count = words - MIN_WORDS
    nouns = random.Random().choices(_NOUNS, k=count + _VARIANTS)
    text = " ".join([*nouns, ""])
    starts = array("q", itertools.accumulate((len(noun) + 1 for noun in nouns), initial=0))
    firsts = itertools.cycle(range(_VARIANTS))
    return (DatasetRow(text[starts[first] : starts[first + count]] + _TASK) for first in firsts)


def digest(value: object) -> str:
    """Tells one input from another in a result, without giving its name or content away."""
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:12]
