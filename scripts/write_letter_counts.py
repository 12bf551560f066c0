"""Write keys/letter_counts.py, from the words in Python's own library."""

import math
import random
import re
import sysconfig
import textwrap
from collections import Counter
from itertools import groupby, pairwise
from pathlib import Path
from string import ascii_lowercase

MODULE = Path(__file__).parents[1] / "src/keysweep/keys/letter_counts.py"
_LEAST_WORDS = 5
_LEAST_FILES = 3  # rarer words are mostly test data
_COMPOUNDS = 200_000


def words() -> Counter[str]:
    """Each word, with the number of files that hold it."""
    found: Counter[str] = Counter()
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        if not {"site-packages", "test", "encodings"} & set(path.parts):
            text = path.read_text("latin-1")
            found.update({word.lower() for word in re.findall("[A-Z]?[a-z]{3,}", text)})
    return Counter({word: n for word, n in sorted(found.items()) if n >= _LEAST_FILES})


def pair_rows(known: Counter[str]) -> list[str]:
    weights = [math.sqrt(files) for files in known.values()]
    # Keys run words together, so the pairs across two words count too.
    text = "".join(random.Random(0).choices(list(known), weights, k=_COMPOUNDS))
    pairs, letters = Counter(pairwise(text)), Counter(text)
    rows = []
    for first in ascii_lowercase:
        shares = ((pairs[first, second] + 1) / letters[first] for second in ascii_lowercase)
        bits = (round(math.log2(26 * share)) for share in shares)
        rows.append("".join(str(min(3, max(-3, bit)) + 3) for bit in bits))
    return rows


def triple_groups(known: Counter[str]) -> list[str]:
    counts = Counter(word[at : at + 3] for word in known for at in range(len(word) - 2))
    common = sorted(triple for triple, count in counts.items() if count >= _LEAST_WORDS)
    groups = groupby(common, key=lambda triple: triple[:2])
    return [f"{start}:{''.join(triple[2] for triple in group)}" for start, group in groups]


def main() -> None:
    known = words()
    lines = [
        '"""How letters follow each other in words. Made by scripts/write_letter_counts.py."""',
        "",
        "# A row for each first letter, a digit for each second. 3 is as often as by chance, and",
        "# each step up or down is a factor of two.",
        'PAIRS = b"""',
        *textwrap.wrap(" ".join(pair_rows(known)), 96),
        '"""',
        "",
        "# Two letters, and those that often follow them.",
        'TRIPLES = b"""',
        *textwrap.wrap(" ".join(triple_groups(known)), 96),
        '"""',
    ]
    MODULE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
