"""Every way to give an image makes the same row, and a bad image names its row."""

import base64
import io
import json
import pickle
from pathlib import Path

import datasets
import fsspec
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from lit_align import AlignmentModule
from lit_align._core import disk, images
from lit_align._core.errors import UserError
from lit_align._data.prepare import prepare
from lit_align._data.prompts import read_prompts
from lit_align._data.settings import DataSettings
from lit_align._report.held_out import retained_rows
from lit_align.callbacks import Report
from lit_align.losses import KTO
from tests import vision
from tests.data.helpers import bot, jsonl, row, splits, tokenizer, user, write

CAT, DOG = vision.png(0), vision.png(1)
BASE64 = base64.b64encode(CAT).decode()
URL = "data:image/png;base64," + BASE64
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
        row([user([{"type": "image", "source": {"type": "base64", "data": BASE64}}, QUESTION])], [bot("A")]),
        row([user([{"type": "image", "source_type": "base64", "data": BASE64}, QUESTION])], [bot("A")]),
        row([user([{"type": "image", "base64": BASE64}, QUESTION])], [bot("A")]),
        *(
            {"input": json.dumps([{"role": "user", "parts": [block, QUESTION]}]), "output": "A", "label": True}
            for block in (
                {"type": "blob", "modality": "image", "content": BASE64},
                {"type": "input_image", "image_url": URL},
                {"inlineData": {"mimeType": "image/png", "data": BASE64}},
                {"image": {"format": "png", "source": {"bytes": BASE64}}},
                {"type": "file", "mediaType": "image/png", "url": URL},
            )
        ),
        row() | {"image": "pictures/../pictures/cat.png", "avatar": "dog.png"},
    ],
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


def saved(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def as_people_save_them():
    """Files that each look like two grey levels side by side, with those levels."""
    sideways, exif = Image.fromarray(np.array([[200], [40]], np.uint8)), Image.Exif()
    exif[0x0112], exif[0x010F] = 8, "the camera"
    sideways = sideways.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    ink = Image.fromarray(np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8))
    palette = Image.fromarray(np.array([[0, 90]], np.uint8)).convert("P")
    deep = Image.fromarray(np.array([[40 * 257, 200 * 257]], np.uint16))
    return {
        "sideways": (saved(sideways, "PNG", exif=exif), [40, 200]),
        "alpha": (saved(ink, "PNG"), [0, 255]),
        "grey alpha": (saved(ink.convert("LA"), "PNG"), [0, 255]),
        "alpha webp": (saved(ink, "WEBP", lossless=True), [0, 255]),
        "palette": (saved(palette, "PNG", transparency=90), [0, 255]),
        "16 bits": (saved(deep, "PNG"), [40, 200]),
        "16-bit tiff": (saved(deep, "TIFF"), [40, 200]),
        "float tiff": (saved(Image.fromarray(np.array([[0.2, 0.6]], np.float32)), "TIFF"), [51, 153]),
    }


@pytest.mark.parametrize("kind", as_people_save_them())
def test_the_model_a_judge_and_a_server_see_what_a_person_sees(read, kind):
    content, levels = as_people_save_them()[kind]
    split = read([row() | {"image": content}])["train"]
    expected = bytes(level for level in levels for _ in "RGB")
    assert pixels(split) == [[expected]]
    (by_url,), (by_path,) = (images.with_parts(split.example(0).prompt, inline=inline) for inline in (True, False))
    head, _, body = by_url["content"][0]["image_url"]["url"].partition(",")
    assert head == "data:image/png;base64"
    for file in (io.BytesIO(base64.b64decode(body)), by_path["content"][0]["path"]):
        sent = Image.open(file)
        assert (sent.format, sent.size, sent.tobytes(), dict(sent.getexif())) == ("PNG", (2, 1), expected, {})


def test_a_large_photo_is_sent_as_a_jpeg_and_a_plain_file_as_it_is():
    large = images.store(saved(Image.new("RGB", (2000, 1500), "red"), "TIFF", compression="packbits"))
    assert images.data_url(large).startswith("data:image/jpeg;base64,/9j/")
    assert images.data_url(images.store(CAT)) == URL


@pytest.mark.parametrize("name", ["{outside}/scan.png", "../scan.png", "file://{outside}/scan.png", "link.png", "up/x"])
def test_an_image_outside_the_root_is_read_only_once_the_root_is_widened(read, name, tmp_path):
    write(tmp_path / "scan.png", DOG)
    write(tmp_path / "x", DOG)
    source = in_file(tmp_path / "log", row() | {"image": name.format(outside=tmp_path)})
    (tmp_path / "log" / "link.png").symlink_to(tmp_path / "scan.png")
    (tmp_path / "log" / "up").symlink_to(tmp_path)
    assert pixels(read(source, image_root=str(tmp_path))["train"]) == [[Image.open(io.BytesIO(DOG)).tobytes()]]
    with pytest.raises(UserError, match=r"rows\.jsonl:1: .* outside data\.image_root"):
        read(source)  # though its tokens are cached


def test_the_root_holds_for_the_replies_that_a_report_retains(tmp_path):
    spec = AlignmentModule(vision.save(tmp_path / "model"), loss=KTO()).batch_spec
    write(tmp_path / "scan.png", DOG)
    report = Report(retain=str(in_file(tmp_path / "log", row() | {"image": "../scan.png"})))
    assert len(retained_rows(report, DataSettings(image_root=str(tmp_path)), spec)) == 1
    with pytest.raises(UserError, match=r"report\.retain: .* outside data\.image_root"):
        retained_rows(report, DataSettings(), spec)


def test_rows_in_memory_may_name_images_in_the_current_folder(read, tmp_path, monkeypatch):
    rows = [row() | {"image": write(tmp_path / "here" / "cat.png", CAT)}]
    with pytest.raises(UserError, match=r"data\.image_root"):
        read(rows)
    monkeypatch.chdir(tmp_path / "here")
    assert len(read(rows)["train"]) == 1


def test_beside_data_in_a_bucket_only_the_named_files_inside_the_root_are_fetched(read):
    rows = [row() | {"image": name} for name in ("cat.png", "../secret.png", "..", "../..", ".", "more")]
    files = {"log/rows.jsonl": jsonl(rows).encode(), "log/cat.png": CAT, "log/more/dog.png": DOG, "secret.png": DOG}
    fsspec.filesystem("memory").pipe({f"/pictures/{name}": content for name, content in files.items()})
    split = read("memory://pictures/log/rows.jsonl", skip_bad_rows=True)["train"]
    assert len(split) == 1
    assert ["image_root" in each["cause"] for each in split.read_report["malformed"]] == [True] * 3 + [False] * 2
    assert [file.name for file in (disk.cache_folder("copies") / "memory").rglob("*.png")] == ["cat.png"]


@pytest.mark.parametrize("container", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("column", "prompt"), [("image_path", "<image>Q"), ("Image Path", "Q"), ("photo", "Q")], ids=range(3)
)
def test_an_image_in_a_column_that_is_not_read_is_refused(read, column, prompt, container, tmp_path):
    given = row(prompt) | {column: "pictures/cat.png"}
    source = in_file(tmp_path, given)
    if container == "parquet":
        pd.DataFrame([given]).to_parquet(source := str(tmp_path / "rows.parquet"))
    with pytest.raises(UserError, match=f"The column '{column}' seems to hold"):
        read(source, skip_bad_rows=True)
    assert len(read(source, columns={"images": column})["train"][0].prompt.images) == 1
    assert not read(source, columns={"images": None})["train"][0].prompt.images


def test_a_text_model_ignores_such_a_column_unless_the_text_has_a_place_for_it():
    assert len(splits([row() | {"image_url": "https://example.invalid/a.jpg"}])["train"]) == 1
    with pytest.raises(UserError, match="The column 'file' seems to hold"):
        splits([row("<image>Q") | {"file": "a.jpg"}])


def test_a_row_whose_image_would_be_cut_off_is_dropped_and_counted(read):
    chat = [user("Here it is."), bot("Thank you."), user("Q")]
    split = read([row(chat, [bot("A")]) | {"image": CAT}, row()], max_length=40)["train"]
    assert len(split) == 1
    assert "image cut off" in split.read_report["dropped"]


@pytest.mark.parametrize("image", [None, CAT], ids=["alone", "beside that image"])
def test_text_that_spells_our_mark_stays_text(read, image):
    text = f"a \ufdd4{images.store(CAT)}\ufdd5 b \ufdd4 c"
    split = read([row(text, text) | {"image": image}])["train"]
    assert len(split[0].prompt.images) == bool(image)
    decode = vision.processor("smolvlm").tokenizer.decode
    assert text in decode(split[0].prompt.tokens)
    assert text in decode(split[0].reply.ids)
    assert json.dumps(split.example(0).to_trl()).count(json.dumps(text)) == 2
    as_text = splits([row(text, text)])["train"]
    assert text in tokenizer().decode(as_text[0].prompt.ids)
    assert as_text.example(0).to_trl()["prompt"] == [user(text)]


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


def test_prompts_to_sample_from_hold_no_copy_of_an_image():
    part = {"type": "image", "source": {"type": "base64", "data": BASE64}}
    rows = [{"prompt": "A", "image": CAT}, {"prompt": "B", "images": [URL]}, {"prompt": [user([part, QUESTION])]}]
    prompts = read_prompts(DataSettings([each | {"id": 7} for each in rows]), chat=True, takes_images=True)
    assert len(pickle.dumps(prompts)) < len(CAT)
    assert [Path(prompts[0].row["image"]).read_bytes(), prompts[0].row["id"]] == [CAT, 7]
    assert all(URL in json.dumps(prompt.columns()) for prompt in prompts)
