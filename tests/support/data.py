import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from lightning_sampling import SamplingDataModule

ROOT = Path(__file__).parents[2]
REFERENCE = json.loads((ROOT / "tests/fixtures/reference_cases.json").read_text())


def as_saved(state):
    """Return a state after a trip through JSON. `weights_only` must be able to load it too."""
    torch.save(state, file := io.BytesIO())
    torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    return json.loads(json.dumps(state))


class Numbers:
    """Rows that say which they are, without being stored."""

    def __init__(self, size, start=0):
        self.size, self.start = size, start

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        assert 0 <= index < self.size
        return {"id": self.start + index}


def numbered(sizes, options=None, **module):
    """A module over `Numbers`; the n-th source's ids start at 1000 n."""
    sources = {
        name: {"dataset": Numbers(size, 1000 * number), **(options or {}).get(name, {})}
        for number, (name, size) in enumerate(sizes.items())
    }
    return SamplingDataModule(sources, **module)


def drawn(data, loader):
    """For each batch, its (source, row) pairs."""
    return [list(zip(data.origin.sources, data.origin.rows, strict=True)) for _ in loader]


def batches(data, epoch=0, rank=0, world_size=1):
    loader = data.train_dataloader(rank, world_size)
    loader.sampler.set_epoch(epoch)
    result = drawn(data, loader)
    assert len(result) == len(loader)
    return result


def flat(lists):
    return [item for items in lists for item in items]


def order(data, epoch=0):
    return flat(batches(data, epoch))


def rows_of(pairs, name):
    return [row for source, row in pairs if source == name]


def ids(loader):
    return flat(batch["id"].tolist() for batch in loader)


def read_all(source, **module):
    """A source's training rows, whole and in their own order."""
    data = SamplingDataModule({"s": source}, 512, shuffle=False, collate_fn=list, **module)
    return flat(data.train_dataloader())


def write_jsonl(path, rows):
    text = "".join(json.dumps(row) + "\n" for row in rows).encode()
    Path(path).write_bytes(gzip.compress(text) if str(path).endswith(".gz") else text)
    return str(path)


def write_shards(folder, sizes, suffix=".jsonl", start=0):
    """Files of unequal length whose ids count on from one to the next."""
    Path(folder).mkdir(exist_ok=True)
    paths = []
    for number, size in enumerate(sizes):
        rows = [{"id": i, "text": f"row {i} " * (1 + i % 5)} for i in range(start, start + size)]
        paths.append(f"{folder}/{number:03}{suffix}")
        if suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(rows), paths[-1], row_group_size=7)
        else:
            write_jsonl(paths[-1], rows)
        start += size
    return paths
