"""Every way to give an image makes the same row, and a bad image names its row."""

import base64
import io

import datasets
import pandas as pd
import pytest
from PIL import Image

from lit_align import AlignmentModule
from lit_align._core import images
from lit_align._core.errors import UserError
from lit_align._data.prepare import prepare
from lit_align._data.settings import DataSettings
from lit_align.losses import KTO
from tests import vision
from tests.data.helpers import bot, jsonl, row, user, write

CAT, DOG = vision.png(0), vision.png(1)
URL = "data:image/png;base64," + base64.b64encode(CAT).decode()
QUESTION = {"type": "text", "text": "Q"}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    spec = AlignmentModule(vision.save(tmp_path_factory.mktemp("smolvlm")), loss=KTO()).batch_spec
    return lambda source, **settings: prepare(DataSettings(source, **{"val_fraction": 0} | settings), spec)


def pixels(split):
    return [[images.opened(image.key).tobytes() for image in split[at].prompt.images] for at in range(len(split))]


def in_file(folder, *rows):
    write(folder / "pictures" / "cat.png", CAT)
    return write(folder / "rows.jsonl", jsonl(rows))


@pytest.mark.parametrize(
    "given",
    [
        row() | {"image": "pictures/cat.png"},
        row() | {"images": ["pictures/cat.png"]},
        row() | {"image": URL},
        row() | {"image": {"path": "pictures/cat.png", "bytes": None}},
        row("<image>Q") | {"images": ["pictures/cat.png"]},
        row([user([{"type": "image"}, QUESTION])], [bot("A")]) | {"images": [URL]},
        row([user([{"type": "image", "path": "pictures/cat.png"}, QUESTION])], [bot("A")]),
        {"messages": [user([{"type": "image_url", "image_url": {"url": URL}}, QUESTION]), bot("A")], "label": True},
        {"conversations": [{"from": "human", "value": "<image>Q"}, {"from": "gpt", "value": "A"}], "label": True}
        | {"images": ["pictures/cat.png"]},
    ],
    ids=range(9),
)
def test_each_spelling_gives_the_same_prompt(read, given, tmp_path):
    expected = read([row() | {"image": CAT}])["train"][0].prompt
    assert len(expected.images) == 1
    assert read(in_file(tmp_path, given))["train"][0].prompt.key == expected.key


@pytest.mark.parametrize("container", ["csv", "parquet", "dataset", "saved dataset", "pillow"])
def test_each_container_gives_the_same_pixels(read, container, tmp_path):
    rows = [row() | {"image": CAT}, row("R") | {"image": None}]
    source = datasets.Dataset.from_list([rows[0] | {"image": {"bytes": CAT, "path": None}}, rows[1]])
    source = source.cast_column("image", datasets.Image())
    if container == "csv":
        write(tmp_path / "cat.png", CAT)
        source = write(
            tmp_path / "rows.csv", pd.DataFrame([rows[0] | {"image": "cat.png"}, rows[1]]).to_csv(index=False)
        )
    elif container == "pillow":
        source = [rows[0] | {"image": Image.open(io.BytesIO(CAT))}, rows[1]]
    elif container != "dataset":
        path = str(tmp_path / ("rows.parquet" if container == "parquet" else "saved"))
        (source.to_parquet if container == "parquet" else source.save_to_disk)(path)
        source = path
    assert pixels(read(source)["train"]) == [[Image.open(io.BytesIO(CAT)).tobytes()], []]


def test_a_photo_is_turned_upright(read):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.open(io.BytesIO(CAT)).save(buffer, "PNG", exif=exif)
    upright = Image.open(io.BytesIO(CAT)).transpose(Image.Transpose.ROTATE_270)
    assert pixels(read([row() | {"image": buffer.getvalue()}])["train"]) == [[upright.tobytes()]]


def huge():
    buffer = io.BytesIO()
    Image.new("1", (8000, 8000)).save(buffer, "PNG")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"image": "gone.png"}, "'gone.png' is no file"),
        ({"image": "cut.png"}, "an image is damaged"),
        ({"image": "rows.jsonl"}, "an image is damaged, or is no PNG"),
        ({"image": "huge.png"}, "limit of 50,000,000 pixels"),
        ({"image": "https://example.invalid/cat.png"}, "never fetched"),
        ({"image": 3}, "expected an image's path"),
        ({"image": URL, "prompt": "<image> or <image>?"}, "a place for more images"),
        ({"images": [URL, URL], "prompt": "<image>?"}, "has 2 images, and its text has a place for 1"),
        ({"image": URL, "completion": "<image>"}, "a reply holds an image"),
    ],
    ids=range(9),
)
def test_a_bad_image_names_its_line(read, bad, cause, tmp_path):
    write(tmp_path / "cut.png", CAT[:100])
    write(tmp_path / "huge.png", huge())
    with pytest.raises(UserError, match=rf"(?s)rows\.jsonl:2.*{cause}"):
        read(in_file(tmp_path, row(), row() | bad))


def test_an_edited_or_pruned_image_is_read_again(read, tmp_path):
    source = in_file(tmp_path, row() | {"image": "pictures/cat.png"})
    before = read(source)["train"]
    write(tmp_path / "pictures" / "cat.png", DOG)
    after = read(source)["train"]
    assert after.fingerprint != before.fingerprint
    images.path_of(images.key_of(DOG)).unlink()
    assert pixels(read(source)["train"]) == [[Image.open(io.BytesIO(DOG)).tobytes()]]


def test_the_image_tells_prompts_apart_in_votes_and_the_hold_out(read):
    rows = [row(label=at % 2 == 0) | {"image": vision.png(at)} for at in range(20)]
    splits = read(rows, duplicates="majority", val_fraction=0.25)
    assert len(splits["train"]) + len(splits["val"]) == 20
    assert 0 < len(splits["val"]) < 10


def test_a_row_is_never_cut_inside_an_image(read):
    whole = read([row() | {"image": CAT}])["train"][0].prompt
    rows = [row(), row() | {"image": CAT}, row("long " * 40) | {"image": CAT}]
    for limit in (len(whole) - 10, len(whole) + 10):
        split = read(rows, max_length=limit)["train"]
        assert {int((split[at].prompt.ids < 0).sum()) for at in range(len(split))} <= {0, int((whole.ids < 0).sum())}


def test_a_typed_image_token_stays_text(read):
    prompt = read([row("What does <image> mean?")])["train"][0].prompt
    assert not prompt.images
    assert vision.processor("smolvlm").image_token_id not in prompt.ids
