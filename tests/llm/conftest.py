from tests.llm.fixtures import ask, llm, server, word_tokenizer

__all__ = ["ask", "llm", "server", "word_tokenizer"]
