"""From an answer's tokens to its text, one token at a time."""

import codecs
import re
from collections.abc import Sequence

from duolane.models.processing.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")  # SentencePiece's
# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 up.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_OF = {chr(byte): byte for byte in range(256) if byte not in _UNPRINTABLE}
_BYTE_OF |= {chr(0x100 + place): byte for place, byte in enumerate(_UNPRINTABLE)}
_LONGEST_CHARACTER = 4  # bytes

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class TokenBytes:
    """The bytes that each token stands for, as the tokenizer's own decoder has them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._known: dict[int, bytes] = {}
        self._lead = tokenizer.encode("a", 2)
        self._lead_length = len(tokenizer.decode(self._lead))
        self.special = tokenizer.special

    def within_text(self, id: int) -> bytes:
        if (known := self._known.get(id)) is None:
            text = self._tokenizer.decode([*self._lead, id])[self._lead_length :]
            known = self._known[id] = self._bytes(id, text)
        return known

    def starting_text(self, id: int) -> bytes:
        """SentencePiece puts a space before a text, which is no part of it."""
        return self._bytes(id, self._tokenizer.decode([id]))

    def _bytes(self, id: int, text: str) -> bytes:
        if "\N{REPLACEMENT CHARACTER}" in text:  # the token may hold part of a character
            [spelling] = self._tokenizer.tokens([id])
            if found := _BYTE_TOKEN.fullmatch(spelling):
                return bytes.fromhex(found[1])
            if _BYTE_OF.keys() >= set(spelling):
                return bytes(_BYTE_OF[letter] for letter in spelling)
        return text.encode()


class TextStream:
    """One answer's text, without special tokens. It ends before the first stop string."""

    def __init__(self, tokens: TokenBytes, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self._tokens = tokens
        self._stops = [each for each in stop if each]
        self._characters = _Utf8Decoder("replace")
        self._held = ""  # which may be the start of a stop string
        self._starts_text = not prompt or prompt[-1] in tokens.special
        self.is_stopped = False
        # A prompt of ids may end inside a character.
        self._characters.decode(b"".join(map(tokens.within_text, prompt[-_LONGEST_CHARACTER:])))

    def add(self, id: int) -> str:
        """The text that is now safe to send: whole characters, and no part of a stop string."""
        tokens = self._tokens
        if self.is_stopped:
            return ""
        if id in tokens.special:  # which has no text, though a stop string may spell it
            if tokens.within_text(id).decode().strip() not in self._stops:
                return ""
            text, self.is_stopped = self.finish(), True
            return text
        data = tokens.starting_text(id) if self._starts_text else tokens.within_text(id)
        self._starts_text = False
        text = self._characters.decode(data)
        return self._release(text) if self._stops else text

    def finish(self) -> str:
        """What was held back. A character that was left unfinished is U+FFFD."""
        if self.is_stopped:
            return ""
        text = self._release(self._characters.decode(b"", final=True))
        text, self._held = text + self._held, ""
        return text

    def _release(self, new: str) -> str:
        text = self._held + new
        if found := [text.index(stop) for stop in self._stops if stop in text]:
            self.is_stopped, self._held = True, ""
            return text[: min(found)]
        safe = min((_start_of(stop, text) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _start_of(stop: str, text: str) -> int:
    """Where the longest end of `text` starts that is the beginning of `stop`."""
    place = text.find(stop[0], max(0, len(text) - len(stop)))
    while place >= 0 and not stop.startswith(text[place:]):
        place = text.find(stop[0], place + 1)
    return len(text) if place < 0 else place
