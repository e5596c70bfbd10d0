"""Files as people save them, other kinds of data, and the cache."""

import csv
import gzip
import io
import json
import random

import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
from datasets import Dataset, DatasetDict
from filelock import FileLock
from tiny_tokenizers import tiny_tokenizer

import steelyard as sy
from steelyard.data.readers import decoding
from steelyard.data.reading import RowReader
from steelyard.data.store import cache
from steelyard.data.store.table import stats_of
from steelyard.data.tokens.tokenize import ExampleTokenizer
from steelyard.logging import resuming, temporarily
from steelyard.settings.training import TrainSettings
from steelyard.training.data.encoding import encode_sets

ROWS = [
    {"prompt": "Café, s'il vous plaît", "completion": " None", "weight": 0.5, "negative": False, "id": "007"},
    {"prompt": 'He said "NA";\nthen left', "completion": " null", "weight": 2, "negative": True, "id": "NA"},
    {"prompt": "Größe – “three”", "completion": " 007", "weight": 1.125, "negative": False, "id": "null"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=None, **changes):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerow(header or ROWS[0])
    writer.writerows([changes.get(name, str)(value) for name, value in row.items()] for row in ROWS)
    return text.getvalue()


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def arrow_stream(file):
    rows = pyarrow.Table.from_pylist(ROWS)
    with pyarrow.ipc.new_stream(file, rows.schema) as writer:
        writer.write_table(rows)


SAVED = {
    "a.jsonl": JSONL.encode(),
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "wide.jsonl": JSONL.encode("utf-16"),
    "wide-without-mark.jsonl": JSONL.encode("utf-16-be"),
    "windows.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("cp1252"),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "zipped-unnamed.jsonl": gzip.compress(JSONL.encode()),
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "one-line.json": json.dumps(ROWS).encode(),
    "wrapped.json": json.dumps({"data": ROWS}, indent=1).encode(),
    "columns.json": pd.DataFrame(ROWS).to_json().encode(),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "array-misnamed.jsonl": json.dumps(ROWS, indent=2).encode(),
    "lines-misnamed.json": JSONL.encode(),
    "lines-misnamed.csv": JSONL.encode(),
    "a.csv": table().encode(),
    "a.tsv": table("\t").encode(),
    "excel.csv": table(";", weight=lambda w: str(w).replace(".", ",")).replace("\n", "\r\n").encode("cp1252"),
    "unicode-text.txt": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "stated.csv": ("sep=|\n" + table("|")).encode("utf-8-sig"),
    "titled.csv": ("Export, March\n,,,,\n" + table() + ",,,,\n\n").encode(),
    "header-case.csv": table(header=["Prompt", "COMPLETION ", "Weight", "Negative", "id"]).encode(),
    "flags.csv": table(negative={True: "TRUE", False: "no"}.get).encode(),
    "flags-as-numbers.csv": table(negative={True: "1", False: ""}.get).encode(),
    "table-misnamed.json": table().encode(),
    "a.parquet": pd.DataFrame(ROWS).to_parquet(),
    "lists.json": json.dumps(pd.DataFrame(ROWS).to_dict("list")).encode(),
    "by-index.json": pd.DataFrame(ROWS).to_json(orient="index").encode(),
    "split.json": pd.DataFrame(ROWS).to_json(orient="split").encode(),
    "a.xlsx": written(lambda file: pd.DataFrame(ROWS).to_excel(file, index=False)),
    "workbook-misnamed.csv": written(lambda file: pd.DataFrame(ROWS).to_excel(file, index=False, startrow=2)),
    "a.feather": written(pd.DataFrame(ROWS).to_feather),
    "a.arrow": written(arrow_stream),
    "parquet-misnamed.csv": pd.DataFrame(ROWS).to_parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_examples_however_it_was_saved(name, read, tokenizer):
    assert read(name, SAVED[name]) == sy.encode(ROWS, tokenizer)


class TorchRows(torch.utils.data.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return ROWS[index % len(ROWS)]


@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        Dataset.from_list,
        lambda rows: Dataset.from_list(rows).to_iterable_dataset(),
        lambda rows: DatasetDict(train=Dataset.from_list(rows), test=Dataset.from_list(rows[:1])),
        lambda rows: TorchRows(),
        iter,
    ],
)
def test_other_kinds_of_data(make, tokenizer):
    assert sy.encode(make(ROWS), tokenizer) == sy.encode(ROWS, tokenizer)


def test_folders_globs_lists_and_saved_datasets(tmp_path, jsonl, tokenizer, caplog):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "README.md").write_text("About")
    files = [jsonl(ROWS[:2], "parts/1.jsonl"), jsonl(ROWS[2:], "parts/2.jsonl")]
    Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    for data in (tmp_path / "parts", tmp_path / "parts" / "*.jsonl", files, tmp_path / "saved"):
        assert sy.encode(data, tokenizer) == sy.encode(ROWS, tokenizer)
    assert "README.md" in caplog.text
    assert len(sy.encode(files, tokenizer, max_rows=1)) == 1


def test_a_hub_name_goes_to_datasets(monkeypatch, tokenizer):
    asked = []
    splits = DatasetDict(test=Dataset.from_list(ROWS))
    monkeypatch.setattr("datasets.load_dataset", lambda *arguments: asked.append(arguments) or splits)
    assert sy.encode("someone/rows", tokenizer, subset="main", split="test") == sy.encode(ROWS, tokenizer)
    with pytest.raises(sy.SteelyardError, match="Set split to one of: test"):
        sy.encode("someone/rows", tokenizer)
    with pytest.raises(sy.SteelyardError, match="no such file"):
        sy.encode("someone/rows.jsonl", tokenizer)
    assert asked == [("someone/rows", "main"), ("someone/rows", None)]


@pytest.mark.parametrize(
    ("unit", "texts"), [("line", ["[a], b", "c", "d"]), ("paragraph", ["[a], b\nc", "d"]), ("file", ["[a], b\nc\n\nd"])]
)
def test_plain_text(unit, texts, read, tokenizer):
    assert read("a.txt", "[a], b\r\nc\r\n\r\nd\r\n", text_rows=unit) == sy.encode(
        [{"text": t} for t in texts], tokenizer
    )


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Сегодня утром мы долго гуляли по городу и говорили о погоде."),
        ("cp1250", "Zażółć gęślą jaźń, powiedział młody człowiek, który właśnie wrócił."),
        ("cp932", "今日は天気がとても良いので、友達と公園へ散歩に行きました。"),
    ],
)
def test_other_code_pages_are_detected_and_named_in_a_warning(encoding, text, read, tokenizer, caplog):
    assert read("a.txt", text.encode(encoding)) == sy.encode([{"text": text}], tokenizer)
    assert f"is read as {encoding}" in caplog.text


@pytest.mark.parametrize(
    ("encoding", "text", "misreading"),
    [("cp1252", "£3", "'Ł3' in cp1250"), ("cp1250", "Łódź", "'£ódŸ' in cp1252"), ("cp1252", "é Muñoz", "'Muńoz'")],
)
def test_readings_that_are_about_equally_likely_are_shown(encoding, text, misreading, read, tokenizer, caplog):
    content = f"prompt,completion\nWhich?,{text}\n".encode(encoding)
    with pytest.raises(sy.SteelyardError, match=r"a\.csv is not UTF-8.*set encoding") as caught:
        read("a.csv", content)
    assert misreading in str(caught.value)
    assert f"{text.split()[-1]!r} in {encoding}" in str(caught.value)
    assert read("a.csv", content, encoding=encoding) == sy.encode([{"prompt": "Which?", "completion": text}], tokenizer)
    with temporarily(resuming, True):
        assert len(read("a.csv", content)) == 1
    assert "goes on as it began" in caplog.text


@pytest.mark.parametrize("start", ["plain", "Größe"])
def test_the_rest_of_a_long_file_is_read_in_the_usual_encoding_of_those_that_fit_its_start(
    start, read, tokenizer, monkeypatch
):
    monkeypatch.setattr(decoding, "_SAMPLE_BYTES", 1000)
    lines = [f"This line is about the word {start}, and nothing else."] * 40 + ["Muñoz has £3"]
    content = "\n".join(lines).encode("utf-8" if start.isascii() else "cp1252")
    assert read("a.txt", content) == sy.encode([{"text": line} for line in lines], tokenizer)


def test_bytes_that_are_no_text_are_refused(read):
    with pytest.raises(sy.SteelyardError, match="not text in a known encoding"):
        read("a.txt", random.Random(0).randbytes(2001))


def test_encoding_overrides_the_detection_and_names_a_byte_that_does_not_fit(read, tokenizer, caplog):
    assert read("a.txt", "Größe".encode("cp850"), encoding="cp850") == sy.encode([{"text": "Größe"}], tokenizer)
    assert not caplog.text
    with pytest.raises(sy.SteelyardError, match="line 2: the byte 0xff is not utf-8"):
        read("a.jsonl", '{"text": "é é"}\n'.encode() + b'{"text": "\xff"}\n', encoding="utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(3))
def test_unicode_is_known_wherever_the_sample_ends(encoding, shift, read, tokenizer, caplog, monkeypatch):
    monkeypatch.setattr(decoding, "_SAMPLE_BYTES", 1000)
    lines = ["a" * shift + "今日は天気がとても良いので🙂、友達と公園へ散歩に行きました。"] * 40
    assert read("a.txt", "\n".join(lines).encode(encoding)) == sy.encode([{"text": line} for line in lines], tokenizer)
    assert not caplog.text


@pytest.mark.parametrize(
    "text", ["Lufi 👨‍🎨 ✅", "\x1b[32mCafé\x1b[0m", "Café Goë Dînâ-Leçsöfä", "é", "£3", "─┬─┐│", "é 1/9" + "\b" * 60]
)
def test_utf_8_is_never_taken_for_a_code_page(text, read, tokenizer):
    assert read("a.txt", text) == sy.encode([{"text": text}], tokenizer)


def test_a_tsv_that_does_not_quote(read, tokenizer):
    rows = [{"prompt": '"One', "completion": "a"}, {"prompt": '"Two" he said', "completion": "b"}]
    assert read("a.tsv", 'prompt\tcompletion\n"One\ta\n"Two" he said\tb\n') == sy.encode(rows, tokenizer)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_very_long_cell_and_a_field_first_set_on_the_last_line(name, read):
    long = "one " * 80_000
    lines = {
        "a.csv": f"text,weight\n{long},\ntwo,3",
        "a.jsonl": f'{{"text": "{long}"}}\n{{"text": "two", "weight": 3}}',
    }
    limit = csv.field_size_limit()
    first, last = read(name, lines[name])
    assert len(first.tokens) > 80_000
    assert last.weights[-1] == 3
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n[1]\n', r"2 of 3 rows(.|\n)*line 2: this is not JSON(.|\n)*line 3"),
        ("a.jsonl", '{"text": "a\n{"text": "b"}\n', "1 of 2 rows"),
        ("a.jsonl", '{"text": "a", "text": "b"}\n', "'text' is given twice"),
        ("a.jsonl", '{"text": "a", "b": ' + "[" * 100 + "]" * 100 + "}\n", "nested deeper than 64"),
        ("a.jsonl", '{"text": ' + "[" * 100_000 + "\n", "nested deeper than 64"),
        ("a.jsonl", '{"text": "a"}\n{"text": "' + "a" * 2**24, "line 2: the line has over 16,777,216"),
        ("a.json", '[\n{"text": "a"},\n{"text": 5}\n]', "line 3: text is 5"),
        ("a.json", '[\n{"text": "a"},\n', "never closed"),
        ("a.csv", 'text,id\n"a\nb",1\nc, d,2\n', "line 4: it has 3 cells for 2 columns"),
        ("a.csv", 'text,id\na,1\n"b,2\nc,3\n', "line 3: its quotes do not pair up"),
        ("a.csv", "text;weight\na;1.500\n", "decimals or thousands"),
        ("a.csv", "text;weight\na;1.250,5\n", "weight is '1.250,5'"),
        ("a.csv", "text,text\na,b\n", "two columns are named 'text'"),
        ("a.csv", "text,id\n", "no rows"),
        ("a.csv", b"PK\x03\x04", "Unpack it, or save it as CSV"),
        ("a.jsonl", "", "no rows"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-20], "cannot be read"),
        ("a.parquet", SAVED["a.parquet"][:-20], "cannot be read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_by_line_and_cause(name, content, message, read):
    with pytest.raises(sy.SteelyardError, match=message) as caught:
        read(name, content)
    assert name in str(caught.value)


@pytest.fixture
def tokenised(monkeypatch):
    """Caches even small files, and lists the examples that get tokenised."""
    monkeypatch.setattr(cache, "_SMALLEST_CACHED_BYTES", 0)
    examples = []
    original = ExampleTokenizer.__call__

    def recording(self, chunk):
        examples.extend(chunk)
        return original(self, chunk)

    monkeypatch.setattr(ExampleTokenizer, "__call__", recording)
    return examples


def test_a_second_start_reads_the_cache_and_repeats_the_warnings(tokenised, jsonl, tokenizer, caplog):
    rows = [*ROWS, {"prompt": "a", "chosen": " one two", "rejected": " one three", "wieght": 1}]
    first = sy.encode(jsonl(rows), tokenizer)
    second = sy.encode(jsonl(rows), tiny_tokenizer("bos", tokenizer.chat_template))
    assert len(tokenised) == 5
    assert caplog.text.count("wieght") == 2
    assert first == second == sy.encode(rows, tokenizer)


def test_any_change_misses_the_cache(tokenised, jsonl, tokenizer):
    sy.encode(jsonl(ROWS), tokenizer)
    sy.encode(jsonl(ROWS), tokenizer, prompt_weight=1)
    sy.encode(jsonl(ROWS[::-1]), tokenizer)
    tokenizer.add_tokens(["Café"])
    sy.encode(jsonl(ROWS), tokenizer)
    assert len(tokenised) == 4 * len(ROWS)


def test_a_second_start_with_a_holdout_reads_no_row_unless_something_has_changed(
    tokenised, jsonl, tokenizer, tmp_path, monkeypatch
):
    places = []
    read_row = RowReader.__call__
    monkeypatch.setattr(RowReader, "__call__", lambda *given: places.append(given[2]) or read_row(*given))

    def split(rows, **settings):
        places.clear()
        encoded = encode_sets(jsonl(rows), tokenizer, None, TrainSettings(**{"holdout": 0.25} | settings))["train"]
        stats = stats_of(encoded.examples)
        return list(encoded.examples), list(encoded.holdout.examples), stats.rows, stats.rows_digest

    rows = [{"prompt": f"q{n // 2}", "completion": f" {n}", "other": f"o{n % 5}"} for n in range(20)]
    expected = split(rows, cache=False)
    assert not (tmp_path / "cache").exists()
    assert split(rows) == expected
    assert (split(rows), places) == (expected, [])
    (survey,) = (tmp_path / "cache").glob("*/arrays.npz")
    survey.write_bytes(survey.read_bytes().replace(np.arange(20).tobytes(), bytes(160)))
    assert (split(rows), len(places)) == (expected, 20)
    for changed, settings in [(rows[1:], {}), (rows, {"prompt": "{other}"}), (rows, {"max_rows": 9})]:
        assert split(changed, **settings) == split(changed, **settings, cache=False) != expected


def test_a_damaged_or_unwritable_cache_costs_only_time(tokenised, jsonl, tokenizer, tmp_path, monkeypatch, caplog):
    expected = list(sy.encode(jsonl(ROWS), tokenizer))
    next((tmp_path / "cache").glob("*/examples.arrow")).write_bytes(b"1234")
    assert sy.encode(jsonl(ROWS), tokenizer) == expected
    monkeypatch.setenv("STEELYARD_CACHE", jsonl([], "a-file"))
    assert sy.encode(jsonl(ROWS), tokenizer) == expected
    assert "Cannot cache" in caplog.text


@pytest.mark.parametrize("name", ["examples.arrow", "rows.arrow", "stats.json"])
def test_a_cache_file_that_is_zeroed_at_its_size_is_rebuilt(name, tokenised, jsonl, tokenizer, tmp_path):
    expected = list(sy.encode(jsonl(ROWS), tokenizer))
    path = next((tmp_path / "cache").glob(f"*/{name}"))
    path.write_bytes(bytes(path.stat().st_size))
    assert sy.encode(jsonl(ROWS), tokenizer) == expected
    assert any(path.read_bytes())


def test_the_cache_keeps_to_its_limit_and_deletes_only_its_own(tokenised, jsonl, tokenizer, tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    for path in ("partial-killed/entry/tokens", "partial-busy/entry/tokens", "partial-mine/notes", f"{'a' * 32}/notes"):
        (folder / path).parent.mkdir(parents=True)
        (folder / path).write_text("x")
    with FileLock(folder / "partial-busy" / ".lock"):
        sy.encode(jsonl(ROWS), tokenizer)
    assert sorted(path.name for path in folder.glob("partial-*")) == ["partial-busy", "partial-mine"]
    size = sum(path.stat().st_size for path in next(folder.glob("*/stats.json")).parent.iterdir())
    monkeypatch.setenv("STEELYARD_CACHE_GB", str(2.5 * size / 1e9))
    for weight in (1, 2, 1, 3):  # the entry of 1 is used again, and so outlasts that of 2
        sy.encode(jsonl(ROWS), tokenizer, prompt_weight=weight)
    tokenised.clear()
    sy.encode(jsonl(ROWS), tokenizer, prompt_weight=1)
    assert len(list(folder.glob("*/stats.json"))) == 2
    assert tokenised == []
    assert (folder / ("a" * 32) / "notes").exists()


def test_a_dataset_is_cached_by_what_it_holds(tokenised, tokenizer):
    def weighted(weight):
        return Dataset.from_list([{"text": "one"}]).map(lambda _: {"weight": weight}, new_fingerprint="same")

    assert [sy.encode(weighted(weight), tokenizer)[0].weights[-1] for weight in (1, 3, 3)] == [1, 3, 3]
    assert len(tokenised) == 2
