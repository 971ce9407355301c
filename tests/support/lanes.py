"""Follow a stream to a point where every row has been given equally often."""

from unittest.mock import patch

from lightning_sampling.streams.lane_reader import LaneReader


def finish_passes(samples, state, name):
    """Return the samples that bring all lanes to the end of one pass, and the number of passes.

    `samples` are those of the stream after a state, read one at a time and without workers. A lane
    that has finished the pass goes on before the others, so its later samples are left out.
    """
    take, taken, first, latest, given = LaneReader.take, [], {}, {}, []

    def noting(reader, offsets):
        for items, window in take(reader, offsets):
            if reader._stream.where == f"sources.{name}":
                taken.append(((reader._group, reader._share), window.pass_index))
            yield items, window

    with patch.object(LaneReader, "take", noting):
        for sample in samples:
            lane, latest[lane] = taken[-1]
            first.setdefault(lane, latest[lane])
            given.append((sample, latest[lane]))
            last = max(first.values())
            if len(latest) == state["streams"][name]["lanes"] and min(latest.values()) > last:
                return [sample for sample, pass_index in given if pass_index <= last], last + 1
    raise AssertionError(f"a lane of {name} never finishes its pass")
