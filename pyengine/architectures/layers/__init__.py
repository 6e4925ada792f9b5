"""The layers that families are made of.

A layer is a plain function of a value and a `Scope`, from which it reads its own hyperparameters
and tensors. Beside it stands a `Translation`, which says how the hub spells them. No layer knows
what comes before or after it.
"""
