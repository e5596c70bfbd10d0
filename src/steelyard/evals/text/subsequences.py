"""Longest common subsequences, for ROUGE-L and ROUGE-Lsum.

rouge-score fills the table of lengths cell by cell. Here a whole column is one integer (Hyyrö 2004).
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain

Words = Sequence[str]


def common_length(reference: Words, prediction: Words) -> int:
    """The length of a longest common subsequence."""
    return len(reference) - _columns(_places(reference), len(reference), prediction)[-1].bit_count()


def summary_common_length(reference: Sequence[Words], prediction: Sequence[Words]) -> int:
    """How many of the reference's words lie on the subsequence that their sentence shares with any predicted one.

    A word counts no more often than it was predicted.
    """
    hits: Counter[str] = Counter()
    for sentence in reference:
        places = _places(sentence)
        union = {place for other in prediction for place in _common_places(sentence, places, other)}
        hits.update(sentence[place] for place in union)
    return (hits & Counter(chain.from_iterable(prediction))).total()


def _places(reference: Words) -> dict[str, int]:
    """For each word, an integer with a bit set wherever it stands."""
    places: dict[str, int] = {}
    for place, word in enumerate(reference):
        places[word] = places.get(word, 0) | 1 << place
    return places


def _columns(places: dict[str, int], length: int, prediction: Words) -> list[int]:
    """Bit `i` of column `j` is clear where the reference's word `i` lengthens its match with `prediction[:j]`."""
    column = full = (1 << length) - 1
    columns = [column]
    for word in prediction:
        if matches := column & places.get(word, 0):
            column = ((column + matches) | (column - matches)) & full
        columns.append(column)
    return columns


def _common_places(reference: Words, places: dict[str, int], prediction: Words) -> Iterator[int]:
    """Ties between subsequences are broken as in rouge-score, since the union depends on it."""
    columns = _columns(places, len(reference), prediction)
    i, j = len(reference) - 1, len(prediction) - 1
    while i >= 0 and j >= 0:
        if reference[i] == prediction[j]:
            yield i
            i, j = i - 1, j - 1
        elif columns[j + 1] >> i & 1:
            i -= 1
        else:
            j -= 1
