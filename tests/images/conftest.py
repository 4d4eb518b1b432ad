import pytest
from PIL import Image


@pytest.fixture
def tree(tmp_path):
    """Writes image files. The nth is a flat grey of 10 * n, so a test can tell which one it was given."""

    def write(*names):
        for number, name in enumerate(names):
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("L", (8 + number, 8), 10 * number).save(path, "PNG")
        return tmp_path

    return write


@pytest.fixture
def contents():
    """Each image's first pixel, with its class name or number."""

    def read(images):
        greys = [image.convert("L").getpixel((0, 0)) for image in images.read(range(len(images)))]
        if images.labels is None:
            return greys
        labels = [images.class_names[n] if images.class_names else n for n in images.labels.tolist()]
        return list(zip(greys, labels, strict=True))

    return read
