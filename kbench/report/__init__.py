"""Everything that a person reads: text, Markdown and HTML."""
