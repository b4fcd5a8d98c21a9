import base64
import gc
import io
import json
import struct
import threading
import time
import weakref
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import datasets
import numpy as np
import pytest
from pictured import answer, noise, says, served, small_processor
from PIL import Image, ImageFile

from burnish import Chat, InputError
from burnish.data import EncodeSettings, SupervisedFormat, as_rows, encode_prompts, encode_rows, load_rows
from burnish.data.formats.packing import PackedFormat
from burnish.data.formats.preferences import LabelledSequences, PreferenceFormat, UnpairedFormat
from burnish.data.readers import media_files

A, B = noise(0), noise(1, (8, 16))
ASKED = [{"role": "user", "content": "Which?"}]
SLOT = {"type": "image"}


@pytest.fixture(scope="module")
def seeing():
    return Chat(small_processor())


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(png(image)).decode()


def jsonl(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def gist(prompt):
    return prompt.tokens.tolist(), [(media.start, media.key) for media in prompt.media]


def prompts_of(rows, chat, **settings):
    return encode_prompts(as_rows(rows), chat, EncodeSettings(**settings))


def user(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


@pytest.mark.parametrize(
    ("row", "meant"),
    [
        ({"prompt": ASKED, "image": A}, says(A, "Which?")),
        ({"prompt": ASKED, "Images": [png(A), np.asarray(B)]}, says(A, B, "Which?")),
        ({"question": "Which?", "image": np.asarray(A).tolist()}, says(A, "Which?")),
        ({"prompt": user("Is", SLOT, "or", SLOT), "images": [A, B]}, says("Is", A, "or", B)),
        ({"prompt": user(SLOT, "an <image> tag"), "image": A}, says(A, "an <image> tag")),
        ({"conversations": [{"from": "human", "value": "<image>\nOr <image>"}], "images": [A, B]}, says(A, "\nOr ", B)),
        ({"prompt": user("Is", {"type": "image_url", "image_url": {"url": data_url(A)}})}, says("Is", A)),
        ({"prompt": json.dumps(ASKED), "images": json.dumps([data_url(A)])}, says(A, "Which?")),
        ({"prompt": says("Is", A), "image": A}, says("Is", A)),
        ({"prompt": user("an <image> tag"), "images": [], "video": ""}, says("an <image> tag")),
    ],
)
def test_each_spelling_gives_the_prompt_that_it_means(seeing, row, meant):
    before = repr(row)
    (found,) = prompts_of([row], seeing)
    assert gist(found.served) == gist(seeing.prompt(meant)) == gist(seeing.prompt(found.prompt))
    assert repr(row) == before


@pytest.mark.parametrize("streaming", [False, True])
def test_paths_are_relative_to_the_file_that_holds_the_row(seeing, tmp_path, streaming):
    for name, image in (("a", A), ("b", B)):
        rows = [{"messages": ASKED + answer("Text.")}, {"messages": ASKED + answer("This."), "image": "it.png"}]
        image.save(jsonl(tmp_path / name / "train.jsonl", rows).with_name("it.png"))
    examples = encode_rows(load_rows(tmp_path, streaming=streaming), seeing, SupervisedFormat(assistant_only_loss=True))
    meant = [ASKED, says(A, "Which?"), ASKED, says(B, "Which?")]
    assert [gist(sequence.prompt) for (sequence,) in examples] == [gist(seeing.prompt(m)) for m in meant]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "LA"])
def test_a_file_is_turned_and_converted_as_transformers_does(seeing, tmp_path, mode):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise(0, mode="RGBA").convert(mode).save(path := tmp_path / "turned.png", exif=exif)
    (row,) = prompts_of([{"prompt": ASKED, "image": str(path)}], seeing)
    expected = served(seeing.processing_class, user({"type": "image", "path": str(path)}, "Which?"))
    np.testing.assert_array_equal(row.media[0].inputs["pixel_values"], expected["pixel_values"])
    assert row.prompt[0]["content"][0]["image"].size == (12, 16)


@pytest.mark.parametrize("form", ["table", "stream", "parquet"])
def test_image_features_are_read_as_datasets_decodes_them(seeing, tmp_path, form):
    images = [[noise(2, mode="RGBA"), B], []]
    table = datasets.Dataset.from_dict({"prompt": [ASKED] * 2, "images": images, "target": [A, B]})
    table.to_parquet(tmp_path / "train.parquet")
    source = {"table": table, "stream": table.to_iterable_dataset(), "parquet": tmp_path / "train.parquet"}[form]
    first, second = prompts_of(source, seeing)
    assert gist(first.served) == gist(seeing.prompt(says(*table[0]["images"], "Which?"))) and not second.media
    assert [image.size for image in first.columns["images"]] == [A.size, B.size]
    assert first.columns["target"].size == A.size
    if form == "stream":
        assert next(iter(source))["images"][1].size == B.size


def header_only(width, height):
    """A PNG that claims this size, and has the pixels of a small one."""
    content = png(A)
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(None, "there is no file"), (b"text", "damaged"), (png(A)[:200], "cannot be read: .*truncated")],
    ids=["missing", "no image", "truncated"],
)
def test_a_missing_or_corrupt_image_names_its_row(seeing, tmp_path, content, complaint):
    path = jsonl(tmp_path / "train.jsonl", [{"prompt": ASKED}, {"prompt": ASKED, "image": "it.png"}])
    with pytest.raises(InputError, match=f"In line 2 of train.jsonl: .*{complaint}"):
        if content:
            (tmp_path / "it.png").write_bytes(content)
        prompts_of(path, seeing)
    if content:
        table = datasets.Dataset.from_dict({"prompt": [ASKED] * 2, "image": [None, {"bytes": content, "path": None}]})
        with pytest.raises(InputError, match=f"In row 1: .*{complaint}"):
            prompts_of(table.cast_column("image", datasets.Image()), seeing)


@pytest.mark.parametrize("side", [8193, 60_000])
def test_an_image_past_the_limit_is_refused_without_being_decoded(seeing, monkeypatch, side):
    rows = [{"prompt": ASKED, "image": header_only(side, side)}]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    with pytest.raises(InputError, match=r"In row 0: .*past the limit of 67,108,864 pixels"):
        prompts_of(rows, seeing)


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"prompt": user(SLOT, SLOT), "images": [A]}, "places for 2 images, and its column 'images' gives 1"),
        ({"prompt": user("<image>"), "images": [A, B]}, "places for 1 images"),
        ({"prompt": user(SLOT, "Hi")}, "gives 0"),
        ({"prompt": ASKED, "image": A, "images": [B]}, "both 'image' and 'images'"),
        ({"prompt": ASKED, "videos": [[A, A]]}, "Idefics3Processor does not support"),
        ({"prompt": ASKED, "video": [A, B]}, "differ in size"),
        ({"prompt": ASKED, "image": 3}, "not a int"),
        ({"prompt": ASKED, "image": "data:image/png;base64,a"}, "valid base64"),
    ],
)
def test_rows_that_cannot_be_shown_are_refused(seeing, row, complaint):
    with pytest.raises(InputError, match=f"In row 0: .*{complaint}"):
        prompts_of([row], seeing)


@pytest.fixture
def server(monkeypatch):
    """A loopback server's address, and the paths that it has been asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(404 if "missing" in self.path else 200)
            self.end_headers()
            with suppress(OSError):
                for _ in range(20 if "slow" in self.path else 1):
                    self.wfile.write(png(A))
                    time.sleep(0.05)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{listening.server_port}", asked
        listening.shutdown()


def test_a_url_is_fetched_only_on_request_and_then_once(seeing, server):
    address, asked = server
    rows = [{"prompt": ASKED, "image": f"{address}/a.png?signature=secret"}] * 2
    with pytest.raises(InputError, match=r"In row 0: .*a\.png' is a URL\. Set fetch_urls=True"):
        prompts_of(rows, seeing)
    assert not asked
    found = [gist(row.served) for row in prompts_of(rows, seeing, fetch_urls=True)]
    assert found == [gist(seeing.prompt(says(A, "Which?")))] * 2 and len(asked) == 1


@pytest.mark.parametrize(
    ("path", "limits", "complaint"),
    [("missing", {}, "404"), ("slow", {"TIMEOUT_SECONDS": 0.2}, "timed out"), ("a", {"MAX_DOWNLOAD_BYTES": 9}, "9 b")],
)
def test_a_download_has_limits(seeing, server, monkeypatch, path, limits, complaint):
    for name, value in limits.items():
        monkeypatch.setattr(media_files, name, value)
    with pytest.raises(InputError, match=f"In row 0: cannot fetch .*{complaint}"):
        prompts_of([{"prompt": ASKED, "image": f"{server[0]}/{path}"}], seeing, fetch_urls=True)


def test_a_changed_image_or_processor_is_never_served_stale(tmp_path):
    chat = Chat(small_processor())
    path = jsonl(tmp_path / "train.jsonl", [{"prompt": ASKED, "image": "it.png"}])
    for image, splits in ((A, True), (noise(5), True), (noise(5, (16, 4)), True), (A, False)):
        image.save(tmp_path / "it.png")
        chat.processing_class.image_processor.do_image_splitting = splits
        prompts = prompts_of(path, chat)
        assert gist(prompts[0].served) == gist(chat.prompt(says(image, "Which?")))
    prompts = prompts_of(path, chat)
    chat.processing_class.image_processor.do_image_splitting = True
    with pytest.raises(InputError, match=r"In line 1 of train\.jsonl: .*changed after it was prepared"):
        prompts[0]


def test_pixels_are_not_kept_and_workers_give_the_same_rows(seeing, monkeypatch):
    monkeypatch.setattr("burnish.data.encoding.encode._CHUNK_ROWS", 2)
    rows = [{"prompt": ASKED, "completion": answer("a"), "image": png(noise(n)) if n % 4 else None} for n in range(9)]
    examples = encode_rows(as_rows(rows), seeing, SupervisedFormat(), EncodeSettings(num_proc=2))
    pixels = weakref.ref(examples[1][0].media[0].inputs["pixel_values"])
    meant = [says(noise(n), "Which?") if n % 4 else ASKED for n in range(9)]
    assert [gist(sequence.prompt) for (sequence,) in examples] == [gist(seeing.prompt(m)) for m in meant]
    gc.collect()
    assert pixels() is None


def test_nothing_is_cut_inside_an_image(seeing):
    messages = says("Hi") + answer("Yes?") + says(A, "Which?") + answer("This one.")
    (whole,) = seeing.sequences(messages)
    (media,), length = whole.media, len(whole.tokens)

    def cut(max_length, mode):
        format = SupervisedFormat(max_length, mode, assistant_only_loss=True)
        return encode_rows(as_rows([{"messages": messages}]), seeing, format)[0][0]

    assert not cut(media.start, "keep_start").media
    assert cut(media.stop, "keep_start").media[0].stop == media.stop
    assert cut(length - media.start, "keep_end").media[0].start == 0
    with pytest.raises(InputError, match=f"In row 0: .*It takes {media.stop} tokens to keep them, and {length} to"):
        cut(media.stop - 1, "keep_start")
    for max_length in (length - media.start - 1, 5):
        with pytest.raises(InputError, match=f"In row 0: .*It takes {length - media.start} tokens"):
            cut(max_length, "keep_end")


def test_packs_keep_images_and_slices_refuse_them(seeing):
    rows = as_rows([{"prompt": ASKED, "completion": answer("a"), "image": image} for image in (A, None, B)])
    format = PackedFormat(seed=0)
    (pack,) = format.pack(encode_rows(rows, seeing, format))
    meant = (says(A, "Which?"), ASKED, says(B, "Which?"))
    assert sorted(gist(sequence.prompt) for sequence in pack) == sorted(gist(seeing.prompt(m)) for m in meant)
    for strategy in ("bfd_split", "wrapped"):
        with pytest.raises(InputError, match=r'In row 0: .*Use "bfd"'):
            encode_rows(rows, seeing, PackedFormat(strategy=strategy))


def test_both_sides_of_a_pair_and_a_mismatch_keep_their_prompts_images(seeing):
    rows = as_rows([{"chosen": ASKED + answer("a"), "rejected": ASKED + answer("b c"), "image": i} for i in (A, B)])
    meant = [gist(seeing.prompt(says(image, "Which?"))) for image in (A, B)]
    pairs = encode_rows(rows, seeing, PreferenceFormat())
    assert [[gist(side.prompt) for side in pair] for pair in pairs] == [[prompt] * 2 for prompt in meant]
    labelled = LabelledSequences(encode_rows(rows, seeing, UnpairedFormat()), seed=None, block_size=4)
    for index in range(4):
        row, mismatch = labelled[index]
        assert gist(row.prompt) == gist(mismatch.prompt) == meant[index // 2]
        assert mismatch.targets.tolist() == labelled[(index - 1) % 4][0].targets.tolist() != row.targets.tolist()
