import csv
import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import zoo
from tests.support import noisy, put, read_with_mxnet, zoo_command
from zoo.data import Records, pack

FILES = ["cats/a b.jpg", "cats/é.jpg", "dogs/c.jpg"]
A, B, C = FILES


@pytest.fixture(autouse=True)
def _images():
    for number, name in enumerate(FILES):
        put(f"images/{name}", noisy(number))


def packed(text, name="list.csv", encoding="utf-8", **options):
    """[(label or class name, the image's number)]"""
    if not encoding.startswith("utf-8"):
        options["encoding"] = encoding
    report = pack(
        put(name, text.encode(encoding)), "out", force=True, **{"root": "images", "strict": True, **options}
    )
    numbers = {noisy(number): number for number in range(3)}
    labels = [(int(label), numbers[image]) for label, image in read_with_mxnet("out.rec").values()]
    return [(report.classes[label] if report.classes else label, number) for label, number in labels]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_list_saved_on_windows_gives_the_same_bytes(encoding):
    packed(f"7\t3.000000\t{A}\n2\t3.000000\t{B}\n5\t0.000000\t{C}\n", "clean.lst")
    clean = Path("out.rec").read_bytes()
    assert list(read_with_mxnet("out.rec")) == [7, 2, 5]
    packed(
        f"\r\n7\t3\t{A}\r\n\r\n2\t3.000000\t{B}\r\n5\t0\t{C}\r\n\r\n".replace("/", "\\"), "a.lst", encoding
    )
    assert Path("out.rec").read_bytes() == clean


@pytest.mark.parametrize(
    "text",
    [
        f"{A},3\n{B},3\n{C},0",
        f"{A},3.0e+00\n{B},3.0e+00\n{C},0.0e+00",
        f"{A} 3\r{B} 3\r{C}  0\r",
        f"3 {A}\n3 {B}\n0 {C}\n",
        f"0 3.0 {A}\n1 3.0 {B}\n2 0.0 {C}\n",
        f"3;{A}\n3,0;{B}\n0,00;{C}\n",
        f'sep=;\n"Datei";"Klasse"\n"{A}";"3"\n"{B}" ; "3"\n"{C}";0\n;\n',
        f"My images, 2024,,\n,,\npath,label,,\n{A},3,,\n{B},3,,\n{C},0,,\n",
        f",filename,y\n0,{A},3\n1,{B},3\n2,{C},0\n",
        f'path,width,Label,note\n{A},32,3,"two\nlines, one ""quote"""\n{B},32,3,\n{C},32,0,x\n',
        f"path\tlabel\nC:\\Users\\me\\{A}\t3\nC:\\Users\\me\\{B}\t3\nC:\\Users\\me\\{C}\t0\n",
        f"/mnt/old/{A}, 3\n/mnt/old/{B}, 3\n/mnt/old/{C}, 0\n",
        "id,label\ncats/a b,3\ncats/é,3\ndogs/c,0\n",
    ],
)
def test_tables_as_people_save_them(text):
    assert packed(text) == [(3, 0), (3, 1), (0, 2)]


@given(
    st.lists(
        st.text("ab ,;\"'猫|=", min_size=1).map(lambda name: f"x{' '.join(name.split())}y"),
        min_size=3,
        max_size=3,
    ),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_class_names_survive_pythons_csv_writer(names, delimiter, quoting):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, quoting=quoting).writerows(
        [("path", "label"), *zip(FILES, names, strict=True)]
    )
    assert packed(buffer.getvalue()) == list(zip(names, range(3), strict=True))


def test_paths_start_beside_the_list_and_columns_can_be_named():
    text = f"genus,file,kind\nFelis,{A},cat\nCanis,{C},dog\n"
    assert packed(text, "images/list.csv", root=None, columns="file,Kind") == [("cat", 0), ("dog", 2)]
    assert packed(text, root=None, columns="2,1") == [("Felis", 0), ("Canis", 2)]


def test_numbers_are_class_numbers_unless_the_classes_are_named_so():
    text = f"{A},1\n{C},2\n"
    assert packed(text, classes=put("names.txt", b"x\ny\nz")) == [("y", 0), ("z", 2)]
    assert packed(text, classes=put("names.txt", b"1\n2\n3")) == [("1", 0), ("2", 2)]


def test_label_arrays_are_kept_and_doubled_keys_are_not():
    pack(put("a.lst", f"4\t1\t0.5\t{A}\n4\t2\t-8\t{C}\n".encode()), "out", root="images")
    assert read_with_mxnet("out.rec") == {0: ([1, 0.5], noisy(0)), 1: ([2, -8], noisy(2))}
    assert Records("out").labels.tolist() == [1, 2]


def test_slips_in_the_first_row_or_in_spelling_are_pointed_out(caplog):
    packed(f"path,label\n{A},\n{B},Cat\n{C},cat\n", strict=False)
    assert "line 2: it has no label" in caplog.text
    assert "'Cat' and 'cat' are two classes" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        "id,label\n9,1\n2,0\n0,1\n1,1",
        "label,id\n1,9\n0,2\n1,0\n1,1",
        ",id,label\n0,9,1\n1,2,0\n2,0,1\n3,1,1",
        "9 1\n2 0\n0 1\n1 1",
    ],
)
def test_numbers_as_file_names_are_told_from_labels_and_row_numbers(text, caplog):
    for number in range(3):
        put(f"images/{number}.png", noisy(number))
    assert packed(text, strict=False) == [(0, 2), (1, 0), (1, 1)]
    assert "Skipped 9: no such file" in caplog.text
    with pytest.raises(zoo.ZooError, match="Several columns"):
        packed("0,1\n1,2\n2,0")


def test_each_bad_row_is_reported():
    text = f"path,label\n{A},1\n{B},\n{B},-1\n{B},0.5\n{B},1,2\ngone.jpg,1\n{C},0\n{C},0\n"
    report = pack(put("a.csv", text.encode()), "out", root="images")
    assert sorted(dict(report.skipped)) == [*(f"a.csv, line {n}" for n in (3, 4, 5, 6)), "gone.jpg"]
    assert Records("out").labels.tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "It is empty"),
        (f"{A}\n{C}\n".replace(" ", ""), {}, "No row of list.csv has an image's file name and a label"),
        (f"{A},1\n", {"root": "elsewhere"}, "None of the first 1 files.*--root"),
        (f"file,x,y\n{A},1,2\n", {}, "Which column.*file, x, y.*--columns"),
        (f"file,x,y\n{A},1,2\n", {"columns": "file,z"}, "columns of list.csv are file, x, y"),
        (f'{A},1\n{B},"2\n{C},3\n', {}, "after line 1: a quote is not closed"),
        (f"{A},1\n" * 20 + f"{C},N/A\n", {}, "numbers, except for some such as 'N/A'"),
        (f"0\t1\t{A}\n1\t1\t2\t{C}\n", {}, "from 1 to 2 labels"),
        (f"{A} 1 0 5 9 9\n", {}, "Which column"),
        (f"{A},99999999\n", {}, "cannot hold the label"),
        ("PK\3\4", {}, "workbook.*save it as CSV"),
    ],
)
def test_what_cannot_be_read_safely_is_refused(text, options, message):
    with pytest.raises(zoo.ZooError, match=message):
        packed(text, **options)


@pytest.mark.parametrize(
    ("encoding", "name"), [("gbk", "熊猫"), ("cp1252", "café"), ("utf-16", "cat"), ("utf-16-le", "cat")]
)
def test_text_that_is_not_utf8_needs_its_encoding(encoding, name):
    table = put("a.csv", f"{A},{name}\n{C},dog\n".encode(encoding))
    names = put("names.txt", f"{name}\ndog\n".encode(encoding))
    numbers = put("numbers.csv", f"{A},0\n{C},1\n".encode())
    pack(numbers, "by_hand")
    put("by_hand.classes.txt", names.read_bytes())
    for refused in (
        lambda: pack(table, "out"),
        lambda: pack(numbers, "out", classes=names),
        lambda: Records("by_hand"),
    ):
        with pytest.raises(zoo.ZooError, match=r"not text in the encoding UTF-8.*encoding="):
            refused()
    zoo_command("pack", table, "-o", "out", "--classes", names, "--encoding", encoding)
    for prefix in ("out", "by_hand"):
        assert Records(prefix, encoding=encoding).classes == (name, "dog")
    assert name in zoo_command("inspect", "by_hand.rec", "--encoding", encoding)
    with pytest.raises(zoo.ZooError, match=r"no text encoding 'ansii'.*encoding="):
        pack(table, "other", encoding="ansii")
