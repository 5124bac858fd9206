"""Texts and photos of many sizes and kinds, made from what the repository has."""

import random

from PIL import Image, ImageEnhance, ImageOps

from duolane.server.demo import PHOTO
from tests.pictures import EXAMPLES, oriented, saved

_PEOPLE = ["Ada Lovelace", "Jean-Luc Moreau", "Zoë Müller", "Dr. Okonkwo", "Wojciech Żółtowski"]
_PLACES = ["São Paulo", "New York City", "Kraków", "the Gulf of Mexico", "Tokyo (東京)"]
_FIRMS = ["the United Nations", "Siemens AG", "AT&T", "Oxford University", "Real Madrid"]
_FRAMES = [
    "{person} left {firm} for {place} in 2019.",
    "What a wonderful film! {person} has never been better 🙂",
    "I hated every minute in {place}, and {firm} won't refund me.",
    "Is {firm} hiring in {place}?\nAsk {person}'s French assistant.",
]
_ODD = [
    "a",
    "  Spaces,\ttabs and\r\nline breaks  ",
    "Żółć, naïve café, 東京の天気, Привет, 🙂 too",
    "ANGELA MERKEL MET NATO IN BERLIN",
    "3.14159, $20, 50%, a@b.example and <b>tags</b>",
]


def texts(count=50):
    """From one letter to more than any model's limit."""
    chance = random.Random(0)
    prose = (EXAMPLES.parent / "LICENSE").read_text().split()

    def sentence():
        person, place, firm = map(chance.choice, (_PEOPLE, _PLACES, _FIRMS))
        return chance.choice(_FRAMES).format(person=person, place=place, firm=firm)

    def text(number):
        start, words = chance.randrange(len(prose) - 700), [0, 0, 8, 30, 90][number % 5]
        words = 700 if number % 22 == 4 else words
        sentences = (sentence() for _ in range(1 + number % 3))
        return " ".join([*sentences, *prose[start : start + words]])

    return [*map(text, range(count - len(_ODD))), *_ODD]


def photos(count=50):
    """Crops of the two photos, alone and side by side, in many sizes, colours and formats."""
    chance = random.Random(0)
    cat, astronaut = (
        Image.open(path).convert("RGB") for path in (PHOTO, EXAMPLES / "astronaut.jpg")
    )
    both = Image.new("RGB", (900, 450))
    both.paste(cat.resize((450, 450)), (0, 0))
    both.paste(astronaut.resize((450, 450)), (450, 0))

    def photo(number):
        whole = (cat, astronaut, both)[number % 3]
        cuts = [chance.uniform(0, 0.25) * side for side in whole.size * 2]
        image = whole.crop((cuts[0], cuts[1], whole.width - cuts[2], whole.height - cuts[3]))
        scale = chance.choice([0.2, 0.5, 1, 1, 2, 4])
        image = image.resize([int(side * scale * chance.uniform(0.8, 1.2)) for side in image.size])
        image = ImageEnhance.Color(image).enhance(chance.uniform(0.3, 1.6))
        image = ImageOps.mirror(image) if number % 2 else image
        match number % 7:
            case 0:
                return saved(image.convert("L"))
            case 1:
                return saved(image.rotate(90, expand=True), "JPEG", exif=oriented(6))
            case 2:
                return saved(image, "WEBP")
            case 3:
                return saved(image.convert("RGBA"))
        return saved(image, "JPEG", quality=chance.randrange(40, 96))

    return [photo(number) for number in range(count)]
