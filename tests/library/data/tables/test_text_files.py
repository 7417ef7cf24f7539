"""A column of text reaches its encoder as it was typed, or the message names the row."""

import pytest

from fedshift.data.options import Reading
from fedshift.data.tables.files.reading import read_table
from fedshift.errors import InputError


def texts(tmp_path, content, wanted=("note",)):
    (tmp_path / "t.csv").write_text(content)
    raw = read_table(tmp_path / "t.csv", Reading(text="note"), wanted=wanted)
    return raw.text(raw.require("note")).to_pylist()


@pytest.mark.parametrize(
    "typed",
    [["Flood, avoid it", "All fine, thanks"], ["Help, please, now", "ok; fine", "a | b", "x\ty"]],
)
def test_in_a_file_of_texts_alone_a_comma_is_a_comma(tmp_path, typed):
    assert texts(tmp_path, "\n".join(["Note", *typed, ""])) == typed


def test_a_title_like_the_columns_name_hides_no_other_column(tmp_path):
    assert texts(tmp_path, "Note\nnote,age\nflood,1\nfire,2\n") == ["flood", "fire"]


def test_quoted_texts_keep_their_lines_at_any_length(tmp_path):
    long = "a, b\n" * 40_000 + "c"
    content = f'note,y\n"one\n""two"", three",a\nhe is 5" tall,b\n"{long}",a\n'
    assert texts(tmp_path, content) == ['one\n"two", three', 'he is 5" tall', long]


@pytest.mark.parametrize("text", ["note", None])
@pytest.mark.parametrize("between", [1, 30_000])
@pytest.mark.parametrize(
    ("separator", "end"), [("\t", "\n"), ("|", "\r\n"), (",", "\r"), (";", "\n")]
)
def test_a_lone_quotation_mark_swallows_no_rows(tmp_path, text, between, separator, end):
    rows = ['\ufeff"note\n"\ty', '"ok\t" she said\tb', '"Stay in\ta', *["fine\tb"] * between]
    content = end.join([*rows, 'he said "go"\ta', "ok\tb", ""]).replace("\t", separator)
    (tmp_path / "t.csv").write_bytes(content.encode())
    with pytest.raises(InputError, match="row 3: a quotation mark is not closed"):
        read_table(tmp_path / "t.csv", Reading(text=text), wanted=("note", "y"))
