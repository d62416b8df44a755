"""Takes the README's picture: the console on the demo under load. `make capture` runs this.

PYTHONPATH=. .venv/bin/python docs/demo/capture.py docs/images/top.png
"""

import sys
import time
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from pyte.screens import Char
from top import under_load

from tests.support.daemon import BUILD
from tests.support.screen import DOWN, Screen

COLUMNS, LINES = 120, 38
WARM_UP_S = 65  # fills the graphs
HOLD_S = 2.6  # outlasts the order that a move holds still

FONT_SIZE, CELL_WIDTH, CELL_HEIGHT, MARGIN = 20, 12, 24, 14
BACKGROUND, FAINT = "#14171f", "#7b8394"
PALETTE = {
    "default": "#d5dae3",
    "white": "#aab2c0",
    "red": "#f2707a",
    "green": "#7ccf8a",
    "brown": "#e9c46a",
    "blue": "#5b93e8",
    "magenta": "#c58af0",
    "cyan": "#58c4d4",
}
EIGHTHS = "▁▂▃▄▅▆▇█"
FONTS = {
    False: ImageFont.truetype("DejaVuSansMono.ttf", FONT_SIZE),
    True: ImageFont.truetype("DejaVuSansMono-Bold.ttf", FONT_SIZE),
}


def paint_cell(canvas: ImageDraw.ImageDraw, x: int, y: int, cell: Char) -> None:
    """Blocks are drawn to the cell's edges, as terminals do."""
    colour = FAINT if cell.italics else PALETTE[cell.fg]
    right, bottom = x + CELL_WIDTH - 1, y + CELL_HEIGHT - 1
    if cell.reverse:
        canvas.rectangle((x, y, right, bottom), colour)
        colour = BACKGROUND
    if cell.data and cell.data in EIGHTHS:
        height = CELL_HEIGHT * (EIGHTHS.index(cell.data) + 1) // 8
        canvas.rectangle((x, bottom + 1 - height, right, bottom), colour)
    else:
        canvas.text((x, y), cell.data, colour, FONTS[cell.bold])


def picture(screen: Screen) -> Image.Image:
    columns, lines = screen.emulator.columns, screen.emulator.lines
    size = (columns * CELL_WIDTH + 2 * MARGIN, lines * CELL_HEIGHT + 2 * MARGIN)
    image = Image.new("RGB", size, BACKGROUND)
    canvas = ImageDraw.Draw(image)
    for y in range(lines):
        for x, cell in enumerate(screen.cells(y)):
            paint_cell(canvas, MARGIN + x * CELL_WIDTH, MARGIN + y * CELL_HEIGHT, cell)
    return image


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit("usage: capture.py PICTURE.png")
    with under_load(BUILD) as socket:
        time.sleep(WARM_UP_S)
        with Screen(socket, COLUMNS, LINES) as screen:
            screen.wait_for("device hits", "pinned")
            screen.press(DOWN)
            deadline = time.monotonic() + HOLD_S
            screen.wait_until(lambda: time.monotonic() > deadline and "@" in screen.text, "Why")
            while screen.read(0.1):
                pass
            image = picture(screen)
    path = Path(sys.argv[1])
    path.parent.mkdir(exist_ok=True)
    image.quantize(256, dither=Image.Dither.NONE).save(path, optimize=True)


if __name__ == "__main__":
    main()
