"""Text: the tokenizer, chat templates, incremental decoding, stop strings and grammars."""
