"""Tokenizers in Hugging Face's format, for a pretrained encoder or for a bag of words. No torch."""

import re
from collections.abc import Iterable

import numpy as np

from must_da.downloads import get_pretrained_file

# English averages about 4 letters for each token of an English vocabulary; other languages have 1 to 3.
MIN_LETTERS_PER_TOKEN = 3.0


class TextTokenizer:
    def __init__(self, definition: str) -> None:
        from tokenizers import Tokenizer

        self.definition = definition  # The content of a tokenizer.json.
        self.tokenizer = Tokenizer.from_str(definition).compile()

    def count_tokens(self, text: str) -> int:
        return len(self.tokenizer.encode(text))

    def encode_batch(self, texts: Iterable[str]) -> dict[str, np.ndarray]:
        """Return the model inputs `input_ids` and `attention_mask`, int64 (N, T), padded on the right."""
        encodings = self.tokenizer.encode_batch(list(texts))
        return {
            "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
            "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
        }

    def covers_texts(self, texts: Iterable[str]) -> bool:
        """Return False if the vocabulary splits the words of `texts` into fragments, or does not contain them."""
        words = " ".join(word for text in texts for word in re.findall(r"[^\W\d_]+", text[:1000]))
        prefix_length = self.count_tokens("a") - 2  # Without the word, and without the separator at the end.
        tokens = map(self.tokenizer.id_to_token, self.tokenizer.encode(words).ids[prefix_length:-1])
        lengths = [len(token.lstrip("#")) if token and token != "[UNK]" else 0 for token in tokens]
        return bool(lengths) and np.mean(lengths).item() >= MIN_LETTERS_PER_TOKEN


def load_pretrained_tokenizer(name: str) -> TextTokenizer:
    """Load the tokenizer of a hub repository or a local directory, set to pad batches and not to truncate."""
    from tokenizers import Padding, Tokenizer, normalizers

    remedy = "pass its directory as --backbone, or pass --backbone bag-of-words"
    tokenizer = Tokenizer.from_file(get_pretrained_file(name, "tokenizer.json", remedy))
    if re.search(r"\be5\b", name.rstrip("/").rpartition("/")[2]):  # E5 models are trained with this prefix.
        steps = [normalizers.Prepend("query: "), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.truncation = None
    tokenizer.padding = Padding()
    return TextTokenizer(tokenizer.to_str())
