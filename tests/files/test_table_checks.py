"""A table that may be read wrongly is an error, and an ordinary one needs no option."""

from pathlib import Path

import pytest

from lightning_sampling import SamplingError

from support.data import read_all

pytestmark = pytest.mark.parametrize("streaming", [False, True])


def read(tables, streaming, **load):
    paths = [f"{number}.csv" for number in range(len(tables))]
    for path, content in zip(paths, tables, strict=True):
        Path(path).write_text(content)
    source = {"path": paths, "load": load, "streaming": streaming, "max_samples": 40}
    return read_all(source)


def refusal(tables, streaming, **load):
    with pytest.raises(SamplingError) as caught:
        read(tables, streaming, **load)
    return str(caught.value)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("content", "cell"),
    [
        ("good morning\t19000\ngood night\t170\nhello\t42\n", "19000"),
        ("a,0.5\nb,1\n", "0.5"),
        ("a,true\nb,false\n", "true"),
        ("Alien,1979\nHeat,1995\nUp,2009\n", "1979"),
        ("a,,7\nb,1,2\n", "7"),
        ("fine,pos\nawful,neg\ngreat,pos\n", "pos"),
        ("wavs/1.wav|A sentence.\nwavs/2.wav|Another one, too.\n", "wavs/1.wav"),
        ("LJ001-0001|Printing\nLJ001-0002|in being\n", "LJ001-0001"),
        ("hello there,bonjour\ngood night,bonne nuit\nthanks,merci\n", "hello there"),
        ("Go.\tVa !\nHi.\tSalut !\n", "Go."),
        ("Is it raining?,No\nWhat is that?,A cat\n", "Is it raining?"),
    ],
)
def test_a_header_that_looks_like_a_row(content, cell, streaming):
    message = refusal([content], streaming)
    assert "0.csv, line 1: [" in message and f"{cell!r} is like" in message
    assert "load.column_names" in message
    assert read([content], streaming, skiprows=0)
    assert read([content], streaming, column_names=list("xyz")[: 2 + (",," in content)])


@pytest.mark.parametrize(
    "content",
    [
        "country,2019,2020\nPeru,1.5,2.5\nChad,3,2000\nFiji,1,7\n",
        "id,10,20\n1,2,3\n4,5,6\n",
        "word,0,1,2\na,0,1,2\nb,3,4,5\n",
        ",0,1\n0,0.5,0.25\n1,0.75,1.5\n",
        "text,label\nx,pos\ntext,label\ny,neg\n",
        "word\n" + "".join(f"w{number}\n" for number in range(30)) + "word\n",
        "text,empty\nx,\ny,\n",
        "audio|transcript\nwavs/1.wav|A sentence.\n",
        "first name,last name\nMary Ann,van Dyke\nJo,Li\n",
        "What do you like?,What would you change?\nThe food is good.,Nothing at all\n",
        "en,fr\nhello there,bonjour\n",
        "Who are you?,How old are you?\nAnn,7\nBo,9\n",
        "ticket,n\n113803,1\nA/5 21171,2\n373450,3\nPC 17599,4\n330877,5\n",
        "zip,n\n12345,1\n00123,NA\n54321,\n",
        "title\n1984\nEmma\nDune\n",
        "a;b\nx;1,5\ny;2\nz;3\n",
    ],
)
def test_an_honest_table(content, streaming):
    assert read([content], streaming)


@pytest.mark.parametrize(
    ("content", "example"),
    [
        ('text,score\na,950\n"b\nc",7\nd,"1,200"\n', "line 5: '1,200'"),
        ("text;score\na;0,5\nb;-\nc;2,25\nd;\ne;\nf;\n", "line 3: '-'"),
        ("text;score\na;0,5\nb;1.5\nc;2,25\n", "line 3: '1.5'"),
    ],
)
def test_a_number_column_that_a_few_cells_make_text(content, example, streaming):
    message = refusal([content], streaming)
    assert "column 'score'" in message and example in message
    assert "load.thousands" in message and "load.dtype: {score: str}" in message
    assert read([content], streaming, dtype={"score": "str"})


def test_one_of_several_tables_cannot_make_numbers_text(streaming):
    tables = ["a,n\nx,1\ny,2\n", 'a,n\nx,1\ny,"1,200"\n']
    assert "1.csv, line 3" in refusal(tables, streaming)
    assert [row["n"] for row in read(tables, streaming, thousands=",")[:4]] == [1, 2, 1, 1200]


def test_placeholders_among_numbers_are_nulls(streaming):
    rows = read(["n,word\n1,?\n?,b\n-,c\n"], streaming, na_values=["-"])[:3]
    assert rows == [{"n": 1, "word": "?"}, {"n": None, "word": "b"}, {"n": None, "word": "c"}]


def test_integers_are_numbers_as_far_as_int64_goes(streaming):
    numbers = [5, -6000000000000000001, 2**63 - 1, -(2**63), 9223372036854775799]
    rows = read(["n,m\n" + "".join(f"{n},{2**63}\n" for n in numbers)], streaming)[:5]
    assert rows == [{"n": n, "m": str(2**63)} for n in numbers]


def test_a_table_of_one_line_is_a_header_only_if_a_stream_knows_it(streaming):
    assert "has a header (x, y) but no rows" in refusal(["x,y\n", "a,n\nx,1\n"], streaming)
    if streaming:
        assert read(["a,n\n", "a,n\nx,1\n"], streaming)[0] == {"a": "x", "n": 1}


@pytest.mark.parametrize(
    "content",
    [
        'a,b,c\n"1,200.75","1,200","1,2"\n2,3,x\n',
        "a;b;c\n1.200,75;1.200;1,2\n2;3;x\n",
        "a;b;c\n1\xa0200,75;1\xa0200;1,2\n2;3;x\n",
    ],
)
def test_a_thousands_mark_that_leaves_no_doubt_needs_no_option(content, streaming):
    rows = read([content], streaming, dtype={"c": "str"})
    assert rows[0] == {"a": 1200.75, "b": 1200, "c": "1,2"}


def test_a_file_of_placeholders_does_not_make_a_column_of_numbers_text(streaming):
    tables = ["text,label\na,0\nb,1\n", "text,label\nc,unknown\nd,unknown\n"]
    assert "1.csv: has only 'unknown' in the column 'label'" in refusal(tables, streaming)
    assert {row["label"] for row in read(tables, streaming, na_values=["unknown"])} == {0, 1, None}
    as_text = read(tables, streaming, dtype={"label": "str"})
    assert {row["label"] for row in as_text} == {"0", "1", "unknown"}


@pytest.mark.parametrize("missing", ["", "NA", "?"])
def test_a_file_with_no_value_in_a_column_of_numbers_has_nulls(missing, streaming):
    tables = [f"text,label\nc,{missing}\nd,{missing}\n", "text,label\na,0.5\nb,1\n"]
    assert {row["label"] for row in read(tables, streaming)} == {0.5, 1, None}
