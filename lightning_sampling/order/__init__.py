"""The order of training samples: (config, history, position) -> (source, row), in integers only.

    counts.py    turns a config and its sources' sizes into a mixture spec (spec.py)
    schedule.py  turns that spec into each source's count in each stage of an epoch
    epochs.py    says which source has each position of an epoch (interleave.py), and which of
                 its samples that is (shuffles.py)
    history.py   records the changes that a run has had
    batchers.py  cuts the order into steps, and a step into ranks

Checkpoints store positions, so a change to any result of this package breaks them.
"""
