"""The `demo-images` data: drawn shapes, with a preference that only the image decides."""

import io
import random
from typing import Any

from lit_align._core.errors import UserError
from lit_align._core.images import INSTALL

COUNT = 96
SIDE = 96  # pixels
REPLIES = {"red": "It is red.", "green": "It is green."}
QUESTIONS = ["What colour is the shape?", "Which colour do you see?", "Name the colour of this shape."]


def rows() -> list[dict[str, Any]]:
    """Return pairs whose two replies are always the same. The shape's colour says which is chosen."""
    rng = random.Random(0)
    found = []
    for number in range(COUNT):
        colour, other = ("red", "green") if number % 2 else ("green", "red")
        row = {"prompt": rng.choice(QUESTIONS), "chosen": REPLIES[colour], "rejected": REPLIES[other]}
        found.append(row | {"image": _drawn(colour, rng)})
    return found


def _drawn(colour: str, rng: random.Random) -> bytes:
    try:
        from PIL import Image, ImageDraw
    except ImportError:
        raise UserError(f"The demo-images data needs pillow. {INSTALL}") from None
    image = Image.new("RGB", (SIDE, SIDE), (rng.randint(200, 255),) * 3)
    size = rng.randint(SIDE // 2, 3 * SIDE // 4)
    left, top = rng.randrange(SIDE - size), rng.randrange(SIDE - size)
    pen = ImageDraw.Draw(image)
    rng.choice([pen.ellipse, pen.rectangle])((left, top, left + size, top + size), fill=colour)
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()
