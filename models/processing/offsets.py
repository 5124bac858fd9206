"""Finds the characters that each token of a text came from, which tokenizers 1 does not tell.

A token spells its characters, apart from what normalizers change: case, Unicode form, accents,
spaces and control characters. So both are folded to one form, and matched from left to right.
An unknown token spells nothing, and gets what lies between its neighbours.
"""

import codecs
import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache

from duolane.models.processing.media import Span

NOWHERE: Span = (0, 0)

_UNKNOWN = ("[UNK]", "<unk>")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_MARKERS = re.compile(r"^##(?=.)|</w>$")  # of a word's middle, and of its end
_IDEOGRAPH = re.compile("[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")
_NO_BASE = "\ue000"  # marks an accent that stands by itself, and so is not that of a letter

# A byte-level vocabulary writes printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
BYTE_LEVEL_SPACE = "\u0120"


def find_spans(text: str, tokens: Sequence[str], is_byte_level: bool) -> list[Span]:
    """Each token's place in `text`, or NOWHERE if it stands only for spaces."""
    spellings = list(_spellings(tokens, is_byte_level))
    cursor, spans = _Cursor(text), list[Span]()
    for number, (spelling, is_unfinished) in enumerate(spellings):
        if not _fold(spelling):
            span = NOWHERE
        elif found := cursor.take(spelling) or cursor.take(_MARKERS.sub("", spelling)):
            span = found
        elif spelling == "[UNK]":
            span = cursor.take_word()
        else:
            later = (spellings[i][0] for i in range(number + 1, len(spellings)))
            following = next((s for s in later if _fold(s) and s not in _UNKNOWN), "")
            span = cursor.take_until(_MARKERS.sub("", following))
        if is_unfinished and (begun := cursor.peek()) != NOWHERE:
            span = begun if span == NOWHERE else (span[0], begun[1])
        spans.append(span)
    return spans


def _spellings(tokens: Sequence[str], is_byte_level: bool) -> Iterator[tuple[str, bool]]:
    """Each token's whole characters, and whether it ends in the middle of another."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for token in tokens:
        if byte := _BYTE_TOKEN.fullmatch(token):
            data = bytes.fromhex(byte[1])
        elif is_byte_level and all(map(_BYTES.__contains__, token)):
            data = bytes(map(_BYTES.__getitem__, token))
        else:
            data = token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
        yield decoder.decode(data), bool(decoder.getstate()[0])


class _Cursor:
    """A place in a text's folded characters. They are folded only as far as tokens reach."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._read = 0  # characters of the text
        self._folded: list[tuple[str, int]] = []  # each with the index of its original
        self._place = 0

    def peek(self) -> Span:
        return self._span(self._place, self._place + 1) if self._at(self._place) else NOWHERE

    def take(self, spelling: str) -> Span | None:
        """Move past these characters, if they come next but for what a normalizer drops."""
        start, place = None, self._place
        for character in _fold(spelling):
            while (found := self._at(place)) != character:
                if not _is_droppable(found):
                    return None
                place += 1
            start = place if start is None else start
            place += 1
        return None if start is None else self._advance(start, place)

    def take_word(self) -> Span:
        """Move past one word as BERT divides them: punctuation and ideographs stand alone."""
        while _is_droppable(found := self._at(self._place)) and found != _NO_BASE:
            self._place += 1
        if not self._at(start := self._place):
            return NOWHERE
        first = self._folded[start][1]
        end = first + 1  # in the text itself, since a character may fold to 18
        while end < len(self._text) and not any(map(_ends_word, self._text[end - 1 : end + 1])):
            end += 1
        del self._folded[start:]
        self._read = end
        return first, end

    def take_until(self, spelling: str) -> Span:
        """Move to the word's end, or to where these characters begin."""
        start, end = self._place, self._place + 1
        if not self._at(start) or self._begins(start, spelling):
            return NOWHERE
        while self._at(end) and not self._begins(end, spelling):
            if self._folded[end][1] > self._folded[end - 1][1] + 1:  # there is a space
                if not all(_is_droppable(self._at(place)) for place in range(start, end)):
                    break
                start = end
            end += 1
        return self._advance(start, end)

    def _begins(self, place: int, spelling: str) -> bool:
        """Whether these characters stand here, and are not only the base of an accented one."""
        end = place + len(folded := _fold(spelling))
        if not folded or any(self._at(i) != character for i, character in enumerate(folded, place)):
            return False
        is_inside = bool(self._at(end)) and self._folded[end][1] == self._folded[end - 1][1]
        return not (is_inside and _is_droppable(self._at(end)))

    def _advance(self, start: int, end: int) -> Span:
        self._place = end
        return self._span(start, end)

    def _span(self, start: int, end: int) -> Span:
        return self._folded[start][1], self._folded[end - 1][1] + 1

    def _at(self, place: int) -> str:
        """The folded character there, or an empty string past the end."""
        while place >= len(self._folded):
            if self._read == len(self._text):
                return ""
            self._folded += [(part, self._read) for part in _fold(self._text[self._read])]
            self._read += 1
        return self._folded[place][0]


@lru_cache(maxsize=1 << 14)
def _fold(text: str) -> str:
    parts = (unicodedata.normalize("NFKD", character) for character in "".join(text.split()))
    return unicodedata.normalize("NFKD", "".join(parts).casefold()).replace(" ", _NO_BASE)


def _is_droppable(character: str) -> bool:
    """Whether a normalizer may have removed it: an accent, a control character or U+FFFD."""
    if character in ("", "\N{REPLACEMENT CHARACTER}"):
        return bool(character)
    return unicodedata.category(character) in ("Mn", "Cc", "Cf", "Co", "Cn")


@lru_cache(maxsize=1 << 14)
def _ends_word(character: str) -> bool:
    is_punctuation = character in string.punctuation or unicodedata.category(character)[0] == "P"
    return is_punctuation or character.isspace() or bool(_IDEOGRAPH.match(character))
