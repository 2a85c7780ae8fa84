import hashlib
import sys

from hypothesis import given
from hypothesis import strategies as st

from moe.data.row_hashes import TextHasher, hash_texts

WHITESPACE = [chr(code) for code in range(sys.maxunicode + 1) if chr(code).isspace()]
# The other characters share their first bytes with whitespace.
TEXTS = st.text(st.sampled_from(WHITESPACE) | st.sampled_from("a \x00\x1b\xa1\u1681\u200b\u2019\u3001专😀"), max_size=8)


def compute_expected_hash(text):
    return int.from_bytes(hashlib.blake2b(" ".join(text.split()).encode(), digest_size=8).digest())


@given(st.lists(TEXTS, min_size=1, max_size=5))
def test_row_hash_is_blake2b_of_the_words(texts):
    texts.append("x".join(WHITESPACE))
    assert hash_texts([text.encode() for text in texts]).tolist() == list(map(compute_expected_hash, texts))


@given(st.lists(TEXTS.filter(bool), max_size=5))
def test_text_hash_does_not_depend_on_blocks(blocks):
    hasher = TextHasher()
    for block in blocks:
        hasher.add_block(block)
    assert hasher.get_hash() == compute_expected_hash("".join(blocks))
