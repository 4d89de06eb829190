"""How many tokens each reply held: the server's count, else a tokenizer's, else one per chunk."""

from collections.abc import Callable, Sequence
from pathlib import Path

from kbench.errors import BadInputError, describe
from kbench.imports import require_extra
from kbench.llm.exchange import SHARE_OF_SEVERAL_WORDS, Exchange

TokenCounter = Callable[[str], int]


def load_tokenizer(location: str) -> TokenCounter:
    """From a tokenizer.json or its folder."""
    require_extra("models", "tokenizers")
    from tokenizers import Tokenizer

    path = Path(location) / "tokenizer.json" if Path(location).is_dir() else Path(location)
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise BadInputError(f"--tokenizer: give a tokenizer.json or its folder; {path}: {describe(error)}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))


def fill_in_counts(replies: Sequence[Exchange], count_tokens: TokenCounter | None) -> None:
    """Count the replies that the server did not. A count stays unknown if chunks plainly hold several tokens."""
    uncounted = [reply for reply in replies if reply.output_tokens is None]
    if count_tokens:
        for reply in uncounted:
            reply.output_tokens, reply.token_source = count_tokens("".join(reply.texts or ())), "tokenizer"
        for reply in replies:
            if reply.texts and not reply.first_chunk_tokens:
                reply.first_chunk_tokens = count_tokens(reply.texts[0])
        return
    chunks = sum(len(reply.chunk_times_s) for reply in uncounted)
    chunks_are_tokens = sum(reply.chunks_of_several_words for reply in uncounted) <= SHARE_OF_SEVERAL_WORDS * chunks
    for reply in uncounted:
        if len(reply.chunk_times_s) == reply.asked_tokens or (chunks_are_tokens and reply.streamed):
            reply.output_tokens, reply.token_source = len(reply.chunk_times_s), "chunks"
        else:
            reply.token_source = "unknown"
