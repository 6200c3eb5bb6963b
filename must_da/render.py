"""Images rendered from what installed packages contain: the stand-in for SynthDigits, and the demo's domains."""

from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from must_da.config import DataKind
from must_da.data import Domain, Problem

IMAGE_SIZE = 32
DEMO_PRINTED_COUNT = 3000
GLYPH_HEIGHT = 48  # Digits are drawn large and then downsampled, which antialiases them.
FONTS = [f"DejaVuSans{style}" for style in ("", "-Bold", "-Oblique", "-BoldOblique", "Mono", "Mono-Bold")]
FONTS += ["DejaVuSerif", "DejaVuSerif-Bold", "DejaVuSerif-Italic"]
FONTS += [f"STIXGeneral{style}" for style in ("", "Bol", "Italic", "BolIta")]
FONTS += ["cmb10", "cmr10", "cmss10", "cmtt10", "cmti10", "cmmi10"]
DIGITS = "0123456789"
SANS_SERIF_DIGITS = "0l23456789"  # Many signs write the digit one as a single stroke, like a sans-serif letter l.


def render_glyph(font: ImageFont.FreeTypeFont | ImageFont.ImageFont, character: str, stroke_width: int) -> Image.Image:
    mask = Image.new("L", (96, 96))
    ImageDraw.Draw(mask).text((16, 8), character, fill=255, font=font, stroke_width=stroke_width)
    mask = mask.crop(mask.getbbox())
    return mask.resize((round(mask.width * GLYPH_HEIGHT / mask.height), GLYPH_HEIGHT))


@cache
def render_glyph_sets() -> list[list[Image.Image]]:
    """Return the cropped masks of the ten digits, for each font and stroke width."""
    import matplotlib

    directory = Path(matplotlib.get_data_path(), "fonts", "ttf")
    fonts = {name: ImageFont.truetype(directory / f"{name}.ttf", 64) for name in FONTS}
    default_font = ImageFont.load_default(64)
    alphabets = [
        *((font, DIGITS) for font in fonts.values()),
        (fonts["DejaVuSans"], SANS_SERIF_DIGITS),
        (fonts["cmss10"], SANS_SERIF_DIGITS),
        (default_font, DIGITS),
        (default_font, SANS_SERIF_DIGITS),
    ]
    return [
        [render_glyph(font, character, stroke_width) for character in characters]
        for font, characters in alphabets
        for stroke_width in (0, 1, 2)
    ]


def render_number_mask(digit: int, rng: np.random.Generator) -> Image.Image:
    """Render a number of one to three digits, cropped around `digit`, with a random font and affine transform."""
    glyph_sets = render_glyph_sets()
    glyphs = glyph_sets[rng.integers(len(glyph_sets))]
    glyph = glyphs[digit]
    gap = int(rng.integers(2, 14))
    top = 64 - GLYPH_HEIGHT // 2
    left = 96 - glyph.width // 2
    right = left + glyph.width
    canvas = Image.new("L", (192, 128))
    canvas.paste(glyph, (left, top))
    left_glyph, right_glyph = (glyphs[index] for index in rng.integers(10, size=2))
    for neighbour, x in ((left_glyph, left - gap - left_glyph.width), (right_glyph, right + gap)):
        if rng.random() < 0.55:
            canvas.paste(neighbour, (x, top + int(rng.normal(0, 3))))
    if rng.random() < 0.3:  # The border of a number plate.
        margin = rng.integers(4, 30, size=4) * (2, 1, 2, 1)
        box = (left - margin[0], top - margin[1], right + margin[2], top + GLYPH_HEIGHT + margin[3])
        ImageDraw.Draw(canvas).rectangle(box, outline=int(rng.integers(60, 256)), width=int(rng.integers(2, 16)))

    angle = rng.normal(0, 0.1)
    zoom = rng.uniform(0.8, 1.15)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear = zoom * rotation @ [[rng.uniform(0.9, 1.7), rng.normal(0, 0.1)], [0, 1]]
    translation = (96, 64) + rng.normal(0, 2, size=2) - linear @ (IMAGE_SIZE, IMAGE_SIZE)
    affine = tuple(np.column_stack([linear, translation]).ravel())
    mask = canvas.transform((2 * IMAGE_SIZE, 2 * IMAGE_SIZE), Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR)
    return mask.reduce(2)


def render_printed_digits(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return coloured, blurred and unevenly lit digits, uint8 (count, 32, 32, 3), and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(10, size=count)
    images = np.empty((count, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    for index, digit in enumerate(labels.tolist()):
        mask = render_number_mask(digit, rng).filter(ImageFilter.GaussianBlur(rng.uniform(0.2, 1.8)))
        foreground = np.asarray(mask, np.float32)[..., None] / 255
        contrast = rng.choice((-1, 1)) * rng.uniform(30, 120)
        if rng.random() < 0.3:  # The shadow of a raised digit.
            darkness = rng.uniform(-0.5, 0.7)
            offset = rng.integers(-2, 3, size=2).tolist()
            foreground = foreground - darkness * np.roll(foreground, offset, (0, 1)) * (1 - foreground)
        background = 128 - contrast / 2 + rng.normal(0, 20) + rng.normal(0, 15, size=3)
        coarse_noise = Image.fromarray(rng.normal(size=rng.integers(2, 12, size=2).tolist()).astype(np.float32))
        lighting = np.asarray(coarse_noise.resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.BICUBIC))
        lighting = lighting[..., None] * rng.uniform(0, 0.2)
        pixels = background + (foreground + lighting) * (contrast + rng.normal(0, 12, size=3))
        noise = rng.normal(0, rng.uniform(0, 3), size=(IMAGE_SIZE, IMAGE_SIZE, 1))
        images[index] = (pixels + noise).clip(0, 255)
    return images, labels


def sample_photo_patches(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return random crops of scikit-learn's two sample photos, uint8 (count, size, size, 3)."""
    from sklearn.datasets import load_sample_images

    photos = np.stack(load_sample_images().images)
    corners = rng.integers((2, photos.shape[1] - size, photos.shape[2] - size), size=(count, 3))
    return np.stack([photos[index, y : y + size, x : x + size] for index, y, x in corners])


def demo() -> Problem:
    """The sources are printed and handwritten digits. The target is other handwriting, blended into photos."""
    from sklearn.datasets import load_digits

    rng = np.random.default_rng(0)
    handwriting = load_digits()
    originals = [Image.fromarray((image * 255 / 16).astype(np.uint8)) for image in handwriting.images]
    enlarged = np.stack([np.asarray(image.resize((20, 24), Image.Resampling.BICUBIC)) for image in originals])
    digits = np.pad(enlarged, ((0, 0), (4, 4), (6, 6)))[..., None].repeat(3, axis=3)  # (1797, 32, 32, 3)
    source_indices, target_indices, test_indices = np.split(np.arange(len(digits)), (400, 1300))

    def blend_into_photos(indices: np.ndarray) -> Domain:
        patches = sample_photo_patches(len(indices), IMAGE_SIZE, rng)
        images = np.abs(patches.astype(int) - digits[indices]).astype(np.uint8)
        return Domain("photo", images, handwriting.target[indices], "scikit-learn's digits on its photos")

    sources = [
        Domain("print", *render_printed_digits(DEMO_PRINTED_COUNT, seed=0), "rendered with matplotlib's fonts"),
        Domain("pen", 255 - digits[source_indices], handwriting.target[source_indices], "scikit-learn's digits"),
    ]
    target = blend_into_photos(target_indices.repeat(6))
    test = blend_into_photos(test_indices.repeat(4))
    return Problem(DataKind.DEMO, sources, target.drop_labels(), test, list(DIGITS))
