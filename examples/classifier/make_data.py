"""Draw the example's pictures into `data/`: two folders of classes, and a manifest."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SHAPES = "circle", "cross", "square"
generator = np.random.default_rng(0)


def draw(shape: str, noise: float, path: Path) -> None:
    image = Image.new("L", (32, 32))
    left, top, side = generator.integers([0, 0, 14], [12, 12, 20]).tolist()
    right, bottom, pen = left + side, top + side, ImageDraw.Draw(image)
    if shape == "cross":
        pen.line((left, top, right, bottom), 255, 3)
        pen.line((left, bottom, right, top), 255, 3)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)((left, top, right, bottom), 255)
    pixels = np.array(image) + generator.normal(0, noise, (32, 32))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)


def main() -> None:
    for folder, count, noise in ("studio", 90, 5), ("street", 300, 40):
        for number in range(count):
            shape = SHAPES[number % 3]
            draw(shape, noise, Path("data", folder, shape, f"{number}.png"))
    with open("data/crowd.csv", "w", newline="") as file:
        manifest = csv.writer(file)
        manifest.writerow(["file", "label", "owner"])
        for number in range(180):
            shape, path = SHAPES[number % 3], Path("data", "crowd", f"{number}.png")
            draw(shape, 20, path)
            manifest.writerow([path.as_posix(), shape, f"owner {number // 6}"])


if __name__ == "__main__":
    main()
