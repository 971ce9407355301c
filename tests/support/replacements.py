"""Read origins with their fillers, and compare packed batches with and without some documents."""

from collections import Counter

from support.data import flat


def entries(origin):
    return list(zip(origin.sources, origin.rows, origin.is_filler, strict=True))


def steps(data, epoch=0, ranks=1):
    """For each global batch, its (source, row, is_filler)."""
    by_rank = []
    for rank in range(ranks):
        loader = data.train_dataloader(rank, ranks)
        loader.sampler.set_epoch(epoch)
        by_rank.append([entries(data.origin) for _ in loader])
    return [flat(step) for step in zip(*by_rank, strict=True)]


def documents(count):
    """Each token is its row's number."""
    return [{"input_ids": [number] * (2 + number * 7 % 9)} for number in range(count)]


def check_packed(plain, data, barred, epoch=0):
    """Of two modules over `documents` that pad with 999. Counts what became of the samples."""
    loaders, kinds = [plain.train_dataloader(), data.train_dataloader()], Counter()
    for loader in loaders:
        loader.sampler.set_epoch(epoch)
    for before, batch in zip(*loaders, strict=True):
        origin, is_padding = data.origin, batch.origin_index < 0
        assert int(batch.origin_index.max()) + 1 == len(origin)
        assert not barred & set(origin.rows)
        assert (batch.labels[is_padding] == -100).all()
        for line, index in enumerate(batch.origin_index.tolist()):
            tokens, was = batch.input_ids[line].tolist(), before.input_ids[line].tolist()
            assert tokens == [999 if entry < 0 else origin.rows[entry] for entry in index]
            assert (batch.labels[line] != -100).any()
            (is_filler,) = {origin.is_filler[entry] for entry in index if entry >= 0}
            labelled = set(before.labels[line].tolist()) - {-100}
            assert is_filler == (labelled <= barred)
            if not is_filler:
                expected = [999 if token in barred else token for token in was]
                assert tokens + [999] * (len(was) - len(tokens)) == expected + [999] * (
                    len(tokens) - len(was)
                )
            kinds["stand-in" if is_filler else "padded" if barred & set(was) else "same"] += 1
    return kinds
