"""Telling random letters from words, also from words that are run together."""

import re
from functools import lru_cache
from itertools import pairwise, repeat
from string import ascii_lowercase

from keysweep.keys.letter_counts import PAIRS, TRIPLES

_LETTERS = ascii_lowercase.encode()
_BY_CHANCE = ord("3")
_PAIR_SCORES = {
    (first, second): digit - _BY_CHANCE
    for first, row in zip(_LETTERS, PAIRS.split(), strict=True)
    for second, digit in zip(_LETTERS, row, strict=True)
}
_COMMON_TRIPLE_SCORE, _RARE_TRIPLE_SCORE = 3, -1
_TRIPLE_SCORES = {
    (group[0], group[1], last): _COMMON_TRIPLE_SCORE
    for group in TRIPLES.split()
    for last in group[3:]
}
_LEAST_LETTERS = 8  # fewer cannot be told from an abbreviation
# Common in keys, and spelt like no word.
_PRODUCTS = re.compile(rb"kafka|sidekiq|graphql|rabbitmq|bullmq|mysql|pubsub|webhook|jwt", re.I)
_PART = re.compile(rb"[A-Z]?[a-z]+|[A-Z]+")


@lru_cache(maxsize=4096)
def looks_random(text: bytes) -> bool:
    if len(text) < _LEAST_LETTERS:
        return False
    parts = [part.lower() for part in _PART.findall(_PRODUCTS.sub(b" ", text))]
    letters = sum(map(len, parts))
    if letters < _LEAST_LETTERS:
        return False
    # Short text gets the benefit of the doubt: abbreviations score low, and secrets are longer.
    # About 1 in 300 random texts of 16 letters passes for words, and 1 in 1,000 of 20.
    # Each further part has fewer pairs and triples to score with.
    scored = letters - (len(parts) - 1) * 3 // 2
    return sum(map(_score, parts)) < min(3 * scored - 40, 1.5 * scored - 16)


def _score(word: bytes) -> int:
    pairs = sum(map(_PAIR_SCORES.__getitem__, pairwise(word)))
    triples = zip(word, word[1:], word[2:], strict=False)
    return pairs + sum(map(_TRIPLE_SCORES.get, triples, repeat(_RARE_TRIPLE_SCORE)))
