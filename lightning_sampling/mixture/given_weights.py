"""The row weights that `reweight_rows` has given in a run, as a checkpoint holds them.

They stay for the whole run, so that its past can be looked up. They replace a source's own
`row_weights` until that option gives other weights than it did at the call.
"""

import base64
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lightning_sampling.config.module import check_row_weights
from lightning_sampling.config.reading import ROW_WEIGHTS, Reading
from lightning_sampling.config.row_weights import to_row_weights
from lightning_sampling.errors import SamplingError, short_repr, suggest
from lightning_sampling.mixture.row_weights import RowWeights
from lightning_sampling.mixture.used_split import UsedSplit

_KEY = "row_weights"


@dataclass(frozen=True)
class GivenWeights:
    """The row weights of all calls in a run.

    Attributes:
        packed: The compressed weights of every call, by their digest.
        now: For each source, the digest of the weights that are in force.
        replaced: For each of those sources, the digest that its option `row_weights` had when the
            call replaced it. It is empty if the source had no such option.
        coming: For each source, the digest of the weights that hold from the next epoch on.
    """

    packed: Mapping[str, str] = field(default_factory=dict)
    now: Mapping[str, str] = field(default_factory=dict)
    replaced: Mapping[str, str] = field(default_factory=dict)
    coming: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "GivenWeights":
        """Return the calls in a state. Between two epochs, the coming weights take effect."""
        if _KEY not in state:
            return cls()
        header, *texts = state[_KEY]
        plain = json.loads(header)
        given = cls(**plain | {"packed": dict(zip(plain["packed"], texts, strict=True))})
        if state.get("position"):
            return given
        replaced = {name: old for name, old in given.replaced.items() if name not in given.coming}
        return cls(given.packed, {**given.now, **given.coming}, replaced)

    def to_state(self) -> dict[str, Any]:
        """Return the entries that a state gets."""
        if not self.packed:
            return {}
        # `torch.distributed.checkpoint` takes a list or a dict apart, but saves a tuple whole.
        header = json.dumps(vars(self) | {"packed": list(self.packed)})
        return {_KEY: (header, *self.packed.values())}

    def with_coming(self, name: str, weights: RowWeights) -> "GivenWeights":
        """Return the calls with one more."""
        # The bytes at one place of each float are alike, and compress better side by side.
        planes = weights.values.astype("<f4").view(np.uint8).reshape(-1, 4).T.tobytes()
        packed = {
            **self.packed,
            weights.digest: base64.b64encode(zlib.compress(planes, 1)).decode(),
        }
        return replace(self, packed=packed, coming={**self.coming, name: weights.digest})

    def has(self, weights: RowWeights) -> bool:
        """Return whether some call has given these weights."""
        return weights.digest in self.packed

    def unpack(self, digest: str) -> RowWeights:
        planes = np.frombuffer(zlib.decompress(base64.b64decode(self.packed[digest])), np.uint8)
        return RowWeights(planes.reshape(4, -1).T.copy().view("<f4").ravel(), digest)

    def choose(
        self, use: UsedSplit, configured: RowWeights | None
    ) -> tuple[RowWeights | None, "GivenWeights"]:
        """Choose between a call's weights and the option's, for a split that is being opened.

        Return the chosen weights, and a copy of this object that records the choice.
        """
        name, before = use.source.name, use.recall.saved_name or use.source.name
        if (digest := self.now.get(before)) is None:
            return configured, self
        now = {other: each for other, each in self.now.items() if other != before}
        replaced = {other: each for other, each in self.replaced.items() if other != before}
        own = configured.digest if configured else ""
        if self.replaced.get(before, own) != own:
            return configured, replace(self, now=now, replaced=replaced)
        weights = self.unpack(digest)
        if len(weights.values) != use.loaded_rows:
            raise SamplingError(
                f"{use.source.where}: no longer has the {len(weights.values):,} rows that "
                "reweight_rows gave weights to. Restore them, or give it new row_weights. In a "
                "pool that is to grow, give the rows that are still to come a weight of 0."
            )
        return weights, replace(self, now=now | {name: digest}, replaced=replaced | {name: own})


def check_given_weights(uses: Mapping[str, list[UsedSplit]], name: str, given: Any) -> RowWeights:
    """Check the arguments of `reweight_rows`, given the open splits of each source."""
    trained = [other for other, own in uses.items() if own[0].is_trained]
    if name not in trained:
        raise SamplingError(
            f"reweight_rows: {short_repr(name)} is no training source. {suggest(name, trained)}"
        )
    use, where = uses[name][0], f"reweight_rows for {name}"
    if "train" not in use.rows:
        raise ROW_WEIGHTS.error(Reading.STREAMED, f"{where}:")
    check_row_weights(where, use.source, use.builder.config)
    weights = RowWeights.of(to_row_weights(where, given))
    weights.check(where, use)
    return weights
