"""Seeded texts. Only their lengths matter to an engine's speed, so they need not make sense."""

import math
from random import Random

_MEDIAN_WORDS = 33
_SIGMA = 0.8
_MOST_WORDS = 250

_VOCABULARY = """
    the of and to in a is that for it with as was on be at by this from or have an they which one
    you were all we when there can been has more if will would about up out so what their some
    time year people way day man woman child world life hand part place week work home water room
    mother father friend house school city country river mountain road garden window door table
    book letter story music picture market money price company question answer problem reason idea
    morning evening night winter summer weather rain sun tree flower bird horse dog cat fish bread
    coffee train ship station doctor teacher student family village island kitchen computer paper
    make take come give find think know see look want use tell ask keep begin help show hear play
    run move live believe bring write read sit stand learn change follow stop speak open walk buy
    build carry grow travel remember explain choose good new first last long great little old big
    small large young early late different important easy heavy quiet warm cold bright dark green
    red white happy strong often never always again together slowly almost before after between
"""
_WORDS = _VOCABULARY.split()


def mixed_texts(count: int, seed: str = "mixed") -> list[str]:
    """Word counts are log-normal, as those of passages tend to be."""
    random = Random(seed)
    sizes = [random.lognormvariate(math.log(_MEDIAN_WORDS), _SIGMA) for _ in range(count)]
    return [_text(random, min(max(round(size), 1), _MOST_WORDS)) for size in sizes]


def short_queries(count: int) -> list[str]:
    random = Random("queries")
    return [_text(random, random.randint(3, 12)) for _ in range(count)]


def of_every_length(count: int) -> list[str]:
    """Lengths spread evenly up to that of the longest mixed text, in no order."""
    random = Random("lengths")
    texts = [_text(random, math.ceil(_MOST_WORDS * (i + 1) / count)) for i in range(count)]
    return random.sample(texts, count)


def _text(random: Random, words: int) -> str:
    return " ".join(random.choices(_WORDS, k=words))
