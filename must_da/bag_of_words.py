"""Text as weighted counts of words and word pairs: the vocabulary, its tokenizer, and svmlight files of counts."""

import io
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from scipy import sparse

from must_da.console import UserError

MAX_TERMS = 10_000
MAX_VOCABULARY_TEXTS = 50_000
# Thai, Lao, Burmese, Khmer, kana and CJK have no spaces between words, so each of their characters is a word.
UNSPACED_SCRIPTS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
SEPARATORS = r"\s!-&(-/:-@\[-`{-¿" + "\u060c\u061f\u0964\u2000-\u206f\u3000-\u303f"
WORD_PATTERN = f"[{UNSPACED_SCRIPTS}!?]|[^{UNSPACED_SCRIPTS}{SEPARATORS}]+"
UNKNOWN_TOKEN = "[UNK]"  # It has the ID 0, which is also the padding.


def create_vocabulary(texts: Sequence[str]) -> tuple[str, list[list[int]]]:
    """Return a tokenizer definition, and the token IDs of the terms that occur in the most texts."""
    from tokenizers import Padding, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

    counts: Counter[tuple[str, ...]] = Counter()
    for text in texts[:: len(texts) // MAX_VOCABULARY_TEXTS + 1]:
        words = re.findall(WORD_PATTERN, unicodedata.normalize("NFKC", text).lower().replace("’", "'"))
        counts.update({*zip(words), *pairwise(words)})
    terms = sorted((term for term in counts if counts[term] > 1), key=lambda term: (-counts[term], term))[:MAX_TERMS]
    if not terms:
        raise UserError("no word of the text occurs twice; check --text-column")
    words = [UNKNOWN_TOKEN, *sorted({word for term in terms for word in term})]
    id_by_word = {word: index for index, word in enumerate(words)}

    tokenizer = Tokenizer(models.WordLevel(id_by_word, unk_token=UNKNOWN_TOKEN))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.Lowercase(), normalizers.Replace("’", "'")]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(WORD_PATTERN), "removed", invert=True)
    # With one extra token, a batch of empty texts still has a valid shape.
    tokenizer.post_processor = processors.TemplateProcessing([{"seq": "A", "type_id": 0}, {"ids": [0], "type_id": 0}])
    tokenizer.padding = Padding()
    return tokenizer.to_str(), [[id_by_word[word] for word in term] for term in sorted(terms, key=len)]


def weight_counts(counts: sparse.csr_matrix) -> sparse.csr_matrix:
    """Return log(1 + count), with each row scaled to unit length."""
    from sklearn.preprocessing import normalize

    return normalize(counts.astype(np.float32).log1p())


def read_svmlight(path: str | Path, feature_count: int) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Return weighted counts and labels, from lines of `label index:count ...` with zero-based indices."""
    from sklearn.datasets import load_svmlight_file

    try:
        content = io.BytesIO(Path(path).read_text("utf-8-sig").encode())
        counts, labels = load_svmlight_file(content, n_features=feature_count, zero_based=True)
        return weight_counts(counts), labels
    except ValueError as error:
        raise UserError(f"{path} is not an svmlight file of {feature_count} word counts ({error})") from error
