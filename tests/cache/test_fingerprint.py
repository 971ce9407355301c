"""Which edits to users' functions and datasets the cache sees, and what it does where it cannot."""

import importlib
import multiprocessing
import os
import random
import re
import signal
import sqlite3
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning import LightningModule, Trainer

from lightning_sampling import SamplingDataModule
from lightning_sampling.cache import packages
from lightning_sampling.cache.fingerprint import fingerprint, fingerprint_user_code
from lightning_sampling.order.integers import make_key
from lightning_sampling.sources.pipeline import RowPipeline

from support.data import Numbers, flat, read_all, write_jsonl
from support.ranks import finish, on_ranks, start

# Each defines `n()`, which gives @: 3 in a first run and 6 in a second. Other files follow.
OWN = {"h1": "def n(): return @"}
RECORD = {
    "site/p1/__init__": "from p1.inner import n",
    "site/p1/inner": "def n(): return @",
    "site/dist-1.dist-info/METADATA": "Name: dist\nVersion: 1",
    "site/dist-1.dist-info/RECORD": "p1/inner.py,sha256=@,1",
}
EDITS = {
    "pattern's flags": "import re\nP = re.compile('A', re.I * (@ > 3))\n"
    "n = lambda: 6 if P.match('a') else 3",
    "keys": "K = dict.fromkeys(range(@)).keys()\nn = lambda: len(K)",
    "values": "K = {0: @}.values()\nn = lambda: sum(K)",
    "mapping proxy": "import types\nK = types.MappingProxyType({0: @})\nn = lambda: K[0]",
    "function's attribute": "def n(): return n.most\nn.most = @",
    "weak reference": "import weakref\nclass K: x = @\nR = weakref.ref(K)\nn = lambda: R().x",
    "weak proxy": "import weakref\nclass K: pass\nk = K(); k.x = @\nR = weakref.proxy(k)\n"
    "n = lambda: R.x",
    "thread's own": "import threading\nL = threading.local(); L.x = @\nn = lambda: L.x",
    "function in a set": "S = {lambda: @, lambda: len(S)}\nn = lambda: max(f() for f in S)",
    "cached method": "import functools\nclass K:\n @functools.cache\n def __call__(s): return @\n"
    "n = K()",
    "dispatch": "import functools\nd = functools.singledispatch(abs)\n"
    "d.register(int, lambda x: @)\nn = lambda: d(0)",
    "long chain of calls": "def n0(): return @\n"
    + "".join(f"def n{i + 1}(): return n{i}()\n" for i in range(400))
    + "n = n400",
    "open file": "open('@', 'w').write('@')\nF = open('@')\nn = lambda: F.seek(0) + int(F.read())",
    "variable": "import os\nos.environ['NN'] = '@'\nn = lambda: int(os.environ['NN'])",
    "variable of a caller": "import os\nfrom os import getenv as get\nos.environ['NN'] = '@'\n"
    "def read(name): return get(name)\nn = lambda: int(read('NN'))",
    "interpolation": "import os, omegaconf\nos.environ['NN'] = '@'\n"
    "C = omegaconf.OmegaConf.create({'x': '${oc.env:NN}'})\nn = lambda: int(C.x)",
    "globals()": "X = @\nn = lambda: globals()['X']",
    "globals().get": "X = @\nn = lambda: globals().get('X')",
    "import_module": ("import importlib\nn = lambda: importlib.import_module('h1').n()", OWN),
    "sys.modules": ("import sys, h1\nn = lambda: sys.modules['h1'].n()", OWN),
    "getattr": ("import h1\nn = lambda: getattr(h1, 'n')()", OWN),
    "module in an object": ("import h1\nK = [h1]\nn = lambda: K[0].n()", OWN),
    "module in a closure": ("import h1\nn = (lambda m: lambda: m.n())(h1)", OWN),
    "import of an import": (
        "def n():\n from h1 import n\n return n()",
        {"h1": "def n():\n import h2\n return h2.N", "h2": "N = @"},
    ),
    "submodule": ("def n():\n import h1.a.b as b\n return b.N", {"h1/a/b": "N = @"}),
    "dotted import": ("def n():\n import h1.a.b\n return h1.a.b.N", {"h1/a/b": "N = @"}),
    "relative import": (
        "from h1.a import n",
        {"h1/a": "def n():\n from . import b\n return b.N", "h1/b": "N = @"},
    ),
    "setting changed later": ("import h1\nh1.N = @\ndef n():\n from h1 import N\n return N", OWN),
    "package": ("import p1\nn = lambda: p1.n()", {"site/p1": "def n(): return @"}),
    "package's function": ("from p1 import n", {"site/p1": "def n(): return @"}),
    "package's commit": ("def n():\n import p1\n return p1.n()", RECORD),
}
UNSEEN = {
    r"DB \(sqlite3.Connection\)": "import sqlite3\nDB = sqlite3.connect(':memory:')\n"
    "DB.execute('pragma user_version = @')\n"
    "n = lambda: DB.execute('pragma user_version').fetchone()[0]",
    r"more \(builtins.generator\)": "class K: pass\nk = K(); k.more = (@ for _ in range(99))\n"
    "n = lambda: next(k.more)",
    "through globals": "X1 = @\nn = lambda i=1: globals()[f'X{i}']",
    "through import_module": (
        "from importlib import import_module\nn = lambda i='1': import_module('h' + i).n()",
        OWN,
    ),
}


@pytest.fixture
def defined(monkeypatch):
    """A case's filter as a new run would define it."""
    Path("site").mkdir()
    monkeypatch.syspath_prepend(Path.cwd()), monkeypatch.syspath_prepend(Path.cwd() / "site")
    monkeypatch.setattr(packages, "_INSTALLED", (*packages._INSTALLED, str(Path.cwd() / "site")))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("NN", "")

    def forget():
        for name in [name for name in sys.modules if name.split(".")[0] in ("h1", "h2", "p1")]:
            del sys.modules[name]
        importlib.invalidate_caches(), packages._hash_release.cache_clear()

    def define(case, value):
        source, files = (case, {}) if isinstance(case, str) else case
        for name, text in files.items():
            path = Path(name if "dist-info" in name else f"{name}.py")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text.replace("@", str(value)))
        forget()
        source = re.sub("@(?!functools)", str(value), source)
        exec(f"{source}\nkeep = lambda row: row['id'] < n()", scope := {"__name__": "__main__"})
        return scope["keep"]

    yield define
    forget()


def kept(keep):
    return len(read_all({"dataset": Numbers(9), "filter": keep}))


def entries(kind="prepared"):
    return [path for path in Path(".cache/v2").glob(f"{kind}-*") if path.is_dir()]


@pytest.mark.mostly_slow
@pytest.mark.filterwarnings("error:.*cannot tell")
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_seen_and_no_edit_is_none(name, defined):
    values = [3, 6] if name == "open file" else [3, 6, 3]
    assert [kept(defined(EDITS[name], value)) for value in values] == values
    assert len(entries()) == 2


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", UNSEEN)
def test_what_cannot_be_seen_is_named_and_not_reused_unless_it_has_a_version(name, defined):
    for value in (3, 6):
        with pytest.warns(match=rf"sources.s.filter: .*{name}.*cache_version"):
            assert kept(defined(UNSEEN[name], value)) == value
    assert not entries()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cannot tell")
        for value in (3, 6, 3):
            keep = defined(UNSEEN[name], value)
            keep.cache_version = value
            assert kept(keep) == value
    assert len(entries()) == 2


def test_what_a_function_does_not_use_of_a_module_does_not_count(defined):
    case = "import h1\nn = lambda: h1.N", {"h1": "N = 4\nother = (@ for _ in '1')"}
    assert [kept(defined(case, value)) for value in (3, 6)] == [4, 4] and len(entries()) == 1


class Table:
    def __init__(self, *texts):
        self.connection = sqlite3.connect(":memory:")
        self.connection.execute("create table rows (text)")
        self.connection.executemany("insert into rows values (?)", [[text] for text in texts])

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return {"text": self.connection.execute("select * from rows").fetchall()[index][0]}


def test_the_digest_stays_the_same_where_the_identity_cannot():
    def made():
        source = {"dataset": range(3), "filter": Table().__getitem__}
        config = SamplingDataModule({"s": source})._core.config
        return RowPipeline.of(config.sources["s"], 0)

    first, second = made(), made()
    assert first.digest == second.digest and first.identity != second.identity
    assert fingerprint(Table()) == fingerprint(Table())


def test_a_value_that_cannot_be_described_is_unseen():
    nested = []
    for _ in range(50_000):
        nested = [nested]
    assert "RecursionError" in fingerprint_user_code(lambda row: nested).unseen[0]


def test_a_streams_first_rows_follow_what_cannot_be_seen(defined):
    write_jsonl("a.jsonl", [{"id": n} for n in range(9)])
    for value in (3, 6):
        keep = defined(next(iter(UNSEEN.values())), value)
        source = {"path": "a.jsonl", "streaming": True, "num_rows": 9, "val_split": 2}
        source["filter"] = lambda row, keep=keep: not keep(row)
        with pytest.warns(match="cannot tell"):
            batch = next(iter(SamplingDataModule({"s": source}, 2).val_dataloader()))
        assert batch["id"].tolist() == [value, value + 1]


def tokens_of_table(texts, end=None):
    source = {"dataset": Table(*texts), "map": dict}
    lm = {"tokenizer": "bytes", "max_length": 16, "packing": "best_fit"}
    with pytest.warns(match=r"connection \(sqlite3.Connection\)"):
        batch = next(iter(SamplingDataModule({"s": source}, lm=lm).train_dataloader()))
    assert set(texts.encode()) <= set(batch["input_ids"].flatten().tolist())
    if end:
        os.kill(os.getpid(), end)


@pytest.mark.slow
def test_entries_that_no_later_run_can_use_leave_the_disk():
    def files_after(*arguments):
        process = multiprocessing.get_context("fork").Process(None, tokens_of_table, args=arguments)
        process.start(), process.join(60)
        assert process.exitcode == -sum(arguments[1:])
        return set(Path(".cache/v2").rglob("*"))

    assert not files_after("abcde")
    assert files_after("axcde", signal.SIGKILL)
    assert not files_after("aycde")
    tokens_of_table("abcde")
    in_use = set(Path(".cache/v2").rglob("*"))
    assert files_after("azcde") == in_use


def with_noise(row):
    return {"noise": random.random()}


def train_on_table():
    class Reads(LightningModule):
        def validation_step(self, batch):
            pass

    source = {"dataset": Table(*"abcde"), "map": with_noise, "val_split": 2}
    data = SamplingDataModule({"s": source}, 5, shuffle=False, collate_fn=list, num_workers=1)
    options = {"logger": False, "enable_progress_bar": False, "use_distributed_sampler": False}
    Trainer(accelerator="cpu", devices=2, strategy="ddp", **options).validate(Reads(), data)
    return flat(data.train_dataloader(0, 1))


@pytest.mark.slow
def test_ranks_that_each_do_the_work_get_the_same_rows():
    first, second = on_ranks(2, train_on_table, timeout=100)
    assert first == second and len(first) == 3
    assert not list(Path(".cache/v2").iterdir())


class Pairs(torch.utils.data.Dataset):
    def __init__(self):
        self.samples = [(str(path), 0) for path in sorted(Path().glob("*.txt"))]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return {"text": Path(self.samples[index][0]).read_text()}


def test_the_files_of_a_wrapped_dataset_count():
    for number in range(6):
        Path(f"{number}.txt").write_text("x")
    for text in ("a", "bb"):
        Path("1.txt").write_text(text)
        source = {"dataset": torch.utils.data.ConcatDataset([Pairs()]), "map": dict}
        assert read_all(source)[1]["text"] == text


ORDINARY = """
import collections, concurrent.futures, dataclasses, enum, functools, logging, multiprocessing
import os, pathlib, re, string, struct, sys, threading, typing, abc, datetime, json
from random import choice
from sys import stderr
from math import sqrt
import datasets, jinja2, numpy as np, omegaconf, PIL.Image, tokenizers, torch, tqdm, transformers

class Colour(enum.Enum):
    RED, BLUE = "r", "b"
    def is_warm(self): return self in WARM
WARM = {Colour.RED, Colour.BLUE}

@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    words: frozenset = dataclasses.field(default_factory=lambda: frozenset("abcdef"))

class Point(typing.NamedTuple):
    x: int = 0

class Images(torch.utils.data.Dataset[int], abc.ABC):
    def __init__(self):
        self.root, self.lock = pathlib.Path("images"), threading.Lock()
        self.transform = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.ReLU())
    @functools.cached_property
    def size(self): return 3
    @torch.no_grad()
    def __getitem__(self, index):
        import scipy_is_not_there, pandas
        logging.getLogger(__name__).info(os.environ.get("RANK"))
        return PIL.Image.open(self.root), super().__getitem__(index)

backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, "a"))
VALUES = [
    Colour.RED, Settings(), Point(), Images(), backend, choice, stderr, sqrt, np.sqrt, np.mean,
    np.random.rand, torch.add, torch.float16, torch.device("cpu"), torch.arange(3), np.eye(2),
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend), logging.getLogger("lab"),
    threading.RLock(), threading.Event(), multiprocessing.Lock(), re.compile("a").match,
    concurrent.futures.ThreadPoolExecutor(), tqdm.tqdm(disable=True), struct.Struct("i"),
    functools.lru_cache(json.loads), collections.defaultdict(list), string.Template("$a"),
    {("a", "b"), ("c", 1), None}, np.random.default_rng(0), PIL.Image.new("L", (2, 2)),
    datasets.Dataset.from_dict({"a": [1]}), omegaconf.OmegaConf.create({"a": "${missing}"}),
    datetime.date(2020, 1, 1), int | None, typing.Optional[int], open(os.devnull, "w"),
    jinja2.Template("{{ a }}"), functools.singledispatch(sqrt), torch._C._get_tracing_state,
]
"""
SHOW = """
import ordinary
from lightning_sampling.cache.fingerprint import fingerprint_user_code
for value in ordinary.VALUES:
    print(type(value), *fingerprint_user_code(value))
"""


@pytest.mark.slow
def test_ordinary_values_are_seen_and_the_same_in_every_process():
    Path("ordinary.py").write_text(ORDINARY)
    first, second = (
        finish(start("-c", SHOW, PYTHONHASHSEED=rank, RANK=rank)).splitlines() for rank in "01"
    )
    assert first == second and [line for line in first if not line.endswith("[]")] == []


@pytest.mark.mostly_slow
@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()).item()])
@pytest.mark.parametrize("option", ["map", "filter"])
def test_a_random_function_gives_a_source_its_own_rows_whoever_came_first(
    option, draw, monkeypatch
):
    def function(row):
        number = draw() if row["id"] > 270 else 1
        return {"id": int(number * 999)} if option == "map" else number > 0.5

    def rows(name):
        source = {"dataset": Numbers(300), option: function}
        data = SamplingDataModule({name: source}, 300, shuffle=False)
        return next(iter(data.train_dataloader()))["id"].tolist()

    first, second = rows("a"), rows("b")
    assert first != second and (first, second) == (rows("a"), rows("b"))
    monkeypatch.setenv("LIGHTNING_SAMPLING_CACHE", "cold")
    assert (second, first) == (rows("b"), rows("a"))


@pytest.mark.parametrize("num_proc", [None, 2])
def test_random_numbers_follow_from_the_sources_name_and_other_work_is_shared(num_proc):
    source = {"dataset": Numbers(3), "map": dict, "num_proc": num_proc}
    SamplingDataModule({"a": source, "b": source}).prepare_data()
    assert len(entries()) == 1
    SamplingDataModule({"a": source | {"map": with_noise}}).prepare_data()
    expected = random.Random(make_key("preprocess", "sources.s", 0)).random()
    assert read_all(source | {"map": with_noise})[0]["noise"] == expected
