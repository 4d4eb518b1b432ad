import numpy as np
import pytest
from PIL import Image

from secateur.data.images import Preprocessing, decoding, open_files
from secateur.errors import SecateurError

ORANGE, GREY = (255, 102, 0), (102, 102, 102)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))


def flat(mode, colour):
    return Image.new(mode, (8, 8), colour)


def pixels_of(path):
    images = open_files([path])
    images.check()
    return Preprocessing((8, 8)).pixels(images.read([0])[0]).permute(1, 2, 0).numpy().astype(int)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("grey.jpg", flat("L", 102), {}, GREY),
        ("grey alpha.png", flat("LA", (102, 255)), {}, GREY),
        ("bilevel.png", flat("1", 1), {}, (255, 255, 255)),
        ("palette.gif", flat("RGB", ORANGE).quantize(), {}, ORANGE),
        ("palette.png", flat("RGB", ORANGE).quantize(), {"transparency": b"\x80"}, ORANGE),
        ("alpha.png", flat("RGBA", (*ORANGE, 200)), {}, ORANGE),
        ("cmyk.jpg", flat("RGB", ORANGE).convert("CMYK"), {"quality": 100}, ORANGE),
        ("progressive.jpg", flat("RGB", ORANGE), {"progressive": True, "quality": 100}, ORANGE),
        ("lossless.webp", flat("RGB", ORANGE), {"lossless": True}, ORANGE),
        *((f"16 bit.{kind}", flat("I;16", 102 * 257), {}, GREY) for kind in ("png", "tif", "pgm")),
    ],
)
def test_every_mode_gives_the_same_colour(tmp_path, name, image, options, colour):
    image.save(tmp_path / name, **options)
    assert np.abs(pixels_of(tmp_path / name) - colour).max() <= 1


@pytest.mark.parametrize("kind", ["png", "tif", "webp"])
def test_exif_rotation_is_undone(tmp_path, kind):
    upright, exif = NOISE.crop((0, 0, 8, 8)), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / f"a.{kind}", exif=exif, lossless=True)
    assert np.array_equal(pixels_of(tmp_path / f"a.{kind}"), upright)


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "bmp"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_image_is_named(tmp_path, kind, share):
    path = tmp_path / f"broken.{kind}"
    NOISE.save(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    images = open_files([tmp_path])
    for use in (images.check, images.read):
        with pytest.raises(SecateurError, match=f"broken.{kind}: "):
            use([0])


@pytest.mark.parametrize("mode", ["F", "I"])
def test_pixels_without_a_fixed_range_are_refused(tmp_path, mode):
    flat(mode, 200).save(tmp_path / "a.tif")
    with pytest.raises(SecateurError, match="no fixed range"):
        pixels_of(tmp_path / "a.tif")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [8193, 10_000, 100_000])
def test_an_oversized_image_is_refused_from_its_header(tmp_path, side):
    (tmp_path / "huge.pgm").write_bytes(f"P5 {side} {side} 255 ".encode())
    with pytest.raises(SecateurError, match=f"huge.pgm: .*{decoding.MAX_PIXELS:,} pixels"):
        open_files([tmp_path]).check()
