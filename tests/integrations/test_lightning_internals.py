"""The check that Lightning has the private attributes that we use."""

import re
from pathlib import Path

import pytest
from lightning.pytorch import Trainer

from lightning_sampling import SamplingError
from lightning_sampling.integrations import lightning_internals

from support.data import numbered
from support.training import Recorder, fit, trainer


def test_every_private_attribute_that_is_used_is_checked():
    source = Path(lightning_internals.__file__).read_text()
    used = set(re.findall(r"(?<!self)\.(_[a-z]\w*)", source))
    checked = " ".join(lightning_internals.EXPECTED_ATTRIBUTES.values()).split()
    assert used and used <= set(checked)


def test_a_version_that_lacks_an_attribute_is_refused_before_training():
    class OtherVersion(Trainer):
        pass

    model, other = Recorder(), trainer(OtherVersion, max_steps=1)
    del other.fit_loop._restarting
    with pytest.raises(SamplingError, match="lacks _restarting of the fit loop, is not laid out"):
        other.fit(model, numbered({"a": 4}))
    assert not model.steps


def test_a_trainer_without_buckets_keeps_lightnings_estimate_of_steps():
    bucketing = {"by": lambda row: 1 + row["id"], "max_total": 9}
    fit(numbered({"a": 8}, bucketing=bucketing), max_steps=1)
    assert fit(numbered({"a": 4}), max_epochs=2).trainer.estimated_stepping_batches == 8
