"""Keeps what users write from becoming the tokens that give a chat its structure.

A message may spell `<|im_end|>`, which a tokenizer cannot tell from the template's own. So a mark
is put inside each such spelling before the template is rendered. The prompt is then cut at the
marks, and each piece is tokenized alone. A chat without such spellings stays in one piece.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate, groupby, pairwise
from os.path import commonprefix

from duolane.models.errors import BadInput
from duolane.models.processing.chat_template import Messages

# Unicode keeps these for a program's internal use.
_MARKS = [chr(code) for code in range(0xFDD0, 0xFDF0)]


class ControlTokens:
    def __init__(self, spellings: Mapping[int, str]) -> None:
        self.ids = frozenset(spellings)
        words = {word for word in spellings.values() if len(word) > 1}
        self._pattern = re.compile(_tree_pattern(words) if words else "(?!)")
        self._beginnings = tuple({word[:end] for word in words for end in range(1, len(word))})

    def spelled_in(self, text: str) -> Iterator[re.Match[str]]:
        """Also those that overlap."""
        start = 0
        while found := self._pattern.search(text, start):
            yield found
            start = found.start() + 1

    def marked(self, messages: Messages, mark: str) -> Messages:
        return [{key: self._marked(text, mark) for key, text in each.items()} for each in messages]

    def pieces(self, prompt: str, mark: str) -> list[str]:
        """The prompt without its marks, cut inside each spelling that had one."""
        parts = prompt.split(mark)
        if len(parts) == 1:
            return parts
        plain, marks = "".join(parts), set(accumulate(map(len, parts)))
        spans = (found.span() for found in self.spelled_in(plain))
        cuts = [start + 1 for start, end in spans if not marks.isdisjoint(range(start + 1, end))]
        return _cut(plain, cuts)

    def _marked(self, text: str, mark: str) -> str:
        places = [found.start() + 1 for found in self.spelled_in(text)]
        if (trimmed := text.rstrip()).endswith(self._beginnings):  # what follows could end it
            places.append(len(trimmed))
        return mark.join(_cut(text, places))


def unused_mark(text: str) -> str:
    if mark := next((mark for mark in _MARKS if mark not in text), None):
        return mark
    raise BadInput("The messages hold all the noncharacters U+FDD0 to U+FDEF. Leave one out.")


def _cut(text: str, places: list[int]) -> list[str]:
    return [text[start:end] for start, end in pairwise([0, *places, len(text)])]


def _tree_pattern(words: Collection[str]) -> str:
    """Matches the longest word. A flat choice would try hundreds of words at each `<`."""
    stem = commonprefix(list(words))  # noqa: RUF071
    rests = sorted(word[len(stem) :] for word in words if word != stem)
    branches = [_tree_pattern(list(group)) for _, group in groupby(rests, lambda rest: rest[0])]
    choice = f"(?:{'|'.join(branches)}){'?' if stem in words else ''}" if branches else ""
    return re.escape(stem) + choice
