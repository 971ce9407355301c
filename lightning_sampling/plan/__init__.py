"""Which sample comes when: (config, history, position) -> (source, row), in integers only.

Checkpoints store positions, so a change to any result of this package breaks them.
"""
