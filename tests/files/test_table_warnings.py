"""A table that may be read wrongly gets a warning, and an honest one gets none."""

import re
import warnings
from pathlib import Path

import pytest

from lightning_sampling import SamplingDataModule, SamplingError

pytestmark = pytest.mark.parametrize("streaming", [False, True])


def warned(tables, streaming, **load):
    """The warnings of two epochs, in each of which a stream makes several passes."""
    paths = [f"{number}.csv" for number in range(len(tables))]
    for path, content in zip(paths, tables, strict=True):
        Path(path).write_text(content)
    source = {"path": paths, "load": load, "streaming": streaming, "max_samples": 40}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = SamplingDataModule({"s": source}, 8, collate_fn=list).train_dataloader()
        list(loader), list(loader)
    return [str(each.message) for each in caught if ".csv" in str(each.message)]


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
    ],
)
def test_a_header_that_looks_like_a_row(content, cell, streaming):
    (message,) = warned([content], streaming)
    assert "0.csv: the header [" in message and f"{cell!r} is like" in message
    assert "load.column_names" in message
    assert not warned([content], streaming, skiprows=0)
    assert not warned([content], streaming, column_names=list("xyz")[: 2 + (",," in content)])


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
        "zip,n\n12345,1\n00123,NA\n54321,\n",
        "title\n1984\nEmma\nDune\n",
        "a;b\nx;1,5\ny;2\nz;3\n",
    ],
)
def test_an_honest_table(content, streaming):
    assert not warned([content], streaming)


@pytest.mark.parametrize(
    ("content", "example"),
    [
        ('text,score\na,0.5\nb,"1,200.75"\n', "'1,200.75' on line 3"),
        ('text,score\na,950\n"b\nc",7\nd,"1,200"\n', "'1,200' on line 5"),
        ("text;score\na;0,5\nb;?\nc;2,25\nd;\ne;\nf;\n", "'?' on line 3"),
        ("text;score\na;0,5\nb;1.5\nc;2,25\n", "'1.5' on line 3"),
    ],
)
def test_a_number_column_that_a_few_cells_make_text(content, example, streaming):
    (message,) = warned([content], streaming)
    assert "column 'score'" in message and example in message
    assert "load.thousands" in message and "load.dtype: {score: str}" in message
    assert not warned([content], streaming, dtype={"score": "str"})


def test_each_of_several_tables_is_warned_of_once(streaming):
    tables = ["a,n\nx,1\ny,2\n", 'a,n\nx,1\ny,"1,200"\n', "x,1000\ny,2\n"]
    assert len(warned(tables, streaming)) == 2
    assert not warned(tables[:2], streaming, thousands=",")


def test_a_table_with_only_a_header(streaming):
    tables, message = ["a,n\n", "a,n\nx,1\n"], "0.csv: has a header (a, n) but no rows"
    if streaming:
        assert [message in warning for warning in warned(tables, streaming)] == [True]
    else:
        with pytest.raises(SamplingError, match=re.escape(message)):
            warned(tables, streaming)
