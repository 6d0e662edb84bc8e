"""Images in the forms that people have them, and what is wrong with some."""

import base64
import io
import json
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

from hf_attn import PackingCollator, load_samples
from hf_attn.data.mixing import fingerprints
from hf_attn.packing import pixels
from tests.images.support import CHATS, alone, chat, picture, processor_of, write


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def stored(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def asking(*parts, **keys):
    content = [*parts, {"type": "text", "text": "What?"}] if parts else "What?"
    turns = [{"role": "user", "content": content, **keys}, CHATS[0][1]]
    return {"messages": turns}


def assert_all_are(rows, messages):
    expected = alone(processor_of(), messages)
    for row in rows:
        batch = PackingCollator()([row])
        tiles = batch["pixel_values"].flatten(0, 1)
        assert batch["input_ids"].equal(expected.input_ids), row["where"]
        assert tiles[tiles.flatten(1).any(1)].equal(expected.pixel_values[0]), row["where"]


def test_every_spelling_gives_the_same_sample(tmp_path):
    encoded = base64.b64encode(stored(picture("a"))).decode()
    url = f"data:image/png;base64,{encoded}"
    turns = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "Noise."}]
    records = [
        *(asking({"type": "image", key: "a.png"}) for key in ("image", "path", "url")),
        asking({"image": str(tmp_path / "a.png")}),
        asking({"type": "image", "url": (tmp_path / "a.png").as_uri()}),
        asking({"type": "image", "base64": encoded}),
        asking({"type": "image_url", "image_url": {"url": url, "detail": "low"}}),
        asking({"type": "input_image", "image_url": url}),
        asking({"type": "image", "source": {"type": "base64", "data": encoded}}),
        asking({"inline_data": {"mime_type": "image/png", "data": encoded}}),
        asking(images=[encoded]),
        asking({"type": "image"}) | {"images": ["a.png"]},
        asking({"type": "image", "text": None, "index": 0}) | {"images": [{"path": "a.png"}]},
        asking() | {"image": ".\\a.png", "images": []},
        {"conversations": turns, "image": "a.png"},
        {"question": "What?", "answer": "Noise.", "Image Path": "a.png"},
        {"prompt": "What?", "completion": "Noise.", "images": '["a.png"]'},
    ]
    rows = load_samples(write(tmp_path, records), processor_of())
    assert len(rows) == len(records)
    assert_all_are(rows, CHATS[0])


def test_images_inside_tables_and_streams(tmp_path):
    columns = {"question": ["What?"], "answer": ["Noise."], "photo": [picture("a")]}
    table = datasets.Dataset.from_dict(columns)
    table.to_parquet(tmp_path / "table.parquet")
    decoded = table.with_transform(lambda rows: rows)  # which gives Pillow's images
    for source in (table, decoded, str(tmp_path / "table.parquet")):
        if source is not decoded:
            with pytest.raises(ValueError, match="photo holds media"):
                load_samples(source, processor_of())
        for streaming in (False, True):
            options = {"columns": {"image": "photo"}, "streaming": streaming}
            assert_all_are(rows := list(load_samples(source, processor_of(), **options)), CHATS[0])
            assert len(rows) == 1


def test_each_turn_has_the_images_before_it_and_no_image_is_a_target(tmp_path):
    file = write(tmp_path, CHATS[4:5])
    first, second = load_samples(file, processor_of(), train_on="each_turn")
    assert_all_are([first], CHATS[4][:2]), assert_all_are([second], CHATS[4])
    (row,) = load_samples(file, processor_of(), train_on="all")
    assert processor_of().image_token_id not in row["labels"]


def test_text_that_spells_the_image_token_stays_text(tmp_path):
    chats = [chat("{a}Is <image> SVG?", "Yes."), chat("Is <image> SVG?", "Yes.")]
    with_image, without = load_samples(write(tmp_path, chats), processor_of())
    token, wanted = processor_of().image_token_id, alone(processor_of(), CHATS[0]).input_ids
    assert with_image["input_ids"].count(token) == (wanted == token).sum()
    assert token not in without["input_ids"] and without["image_refs"] is None


def test_pictures_become_upright_rgb():
    upright, turned = picture("a"), Image.Exif()
    turned[0x0112] = 6
    grey, clear = upright.convert("L"), upright.convert("RGBA")
    clear.putalpha(0)
    for content, expected in (
        (stored(upright.rotate(90, expand=True), exif=turned), upright),
        (stored(grey), grey),
        (stored(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey),
        (stored(upright.quantize(), "GIF"), upright.quantize()),
        (stored(clear), Image.new("RGB", upright.size, "white")),
    ):
        assert np.array_equal(pixels.open_picture(content, ""), expected.convert("RGB"))


def test_max_pixels_bounds_an_image_that_the_processor_would_enlarge(tmp_path):
    (row,) = load_samples(write(tmp_path, CHATS[:1]), processor_of(), max_pixels=64)
    assert PackingCollator()([row])["pixel_values"].shape == (1, 1, 3, 8, 8)
    assert row["input_ids"].count(processor_of().image_token_id) == 4


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (asking() | {"image": "gone.png"}, r"gone\.png: there is no such file"),
        (asking() | {"image": "chats.jsonl"}, r"chats\.jsonl: it is damaged"),
        (asking() | {"image": "half.png"}, r"half\.png: .*truncated"),
        (asking() | {"image": "huge.ppm"}, r"huge\.ppm: 9,000 x 9,000 is over the limit"),
        (asking() | {"image": "https://example.invalid/a.png"}, "is not fetched"),
        (asking() | {"photo": "a.png"}, "photo holds media.*images=photo"),
        ({"question": "<image>What?", "answer": "No.", "image": ""}, "the row has no image"),
        (asking() | {"image": 7}, "must be a path"),
        (asking() | {"image": "a.png", "images": ["b.png"]}, "both hold images"),
        (asking({"type": "image"}), "1 empty places .* has 0"),
        (asking({"type": "image"}) | {"images": ["a.png"] * 2}, "1 empty places .* has 2"),
        ({"messages": chat("Draw.", "{a}")}, "cannot be in a reply"),
        ({"text": "A caption.", "image": "a.png"}, "only a chat's images"),
        (asking({"type": "video", "video": "a.mp4"}), "must be text, images"),
        (asking() | {"audio": "a.wav"}, "audio holds media"),
    ],
)
def test_a_bad_row_is_named(record, message, tmp_path):
    (tmp_path / "half.png").write_bytes(stored(picture("a"))[:300])
    (tmp_path / "huge.ppm").write_bytes(b"P6 9000 9000 255 ")
    with pytest.raises(ValueError, match=rf"chats\.jsonl.*2: .*{message}"):
        load_samples(write(tmp_path, [CHATS[2], record]), processor_of())


def test_a_tokenizer_refuses_images_unless_they_are_left_out(tmp_path):
    file, tokenizer = (
        write(tmp_path, [CHATS[0], asking() | {"images": ["a.png"]}]),
        processor_of().tokenizer,
    )
    with pytest.raises(ValueError, match="reads only text"):
        load_samples(file, tokenizer)
    first, second = load_samples(file, tokenizer, columns={"images": None})
    assert first["input_ids"] == second["input_ids"]


def test_a_tools_list_of_search_results_stays_text(tmp_path):
    found = [{"type": "image", "url": "https://example.invalid/a.png", "title": "cat"}]
    turns = [CHATS[2][0], {"role": "tool", "content": found}, CHATS[2][1]]
    (row,) = load_samples(write(tmp_path, [turns]), processor_of())
    assert json.dumps(found) in processor_of().decode(row["input_ids"])


def test_the_cache_follows_the_pictures(tmp_path):
    file = write(tmp_path, [chat("{a}", "Noise."), chat("{b}", "Noise.")])
    before = load_samples(file, processor_of())
    assert len(set(fingerprints(before))) == 2  # The same ids, and yet no copies.
    written = Path(before.cache_files[0]["filename"]).stat().st_mtime_ns
    again = load_samples(file, processor_of()).cache_files[0]["filename"]
    assert Path(again).stat().st_mtime_ns == written and len(json.dumps(before[0])) < 2000

    (tmp_path / "a.png").unlink()
    with pytest.warns(UserWarning, match="Bad rows skipped: 1"):
        load_samples(file, processor_of(), skip_bad_rows=True)
    shutil.copy(tmp_path / "b.png", tmp_path / "a.png")
    for skip in (False, True):
        rows = load_samples(file, processor_of(), skip_bad_rows=skip)
        assert len(rows) == 2 and len(set(fingerprints(rows))) == 1
