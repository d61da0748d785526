"""Pair torch modules with Keras layers, and torch random ops with Keras random ops.

Terms used here and in dependent packages:

    call       one call of a Keras layer (`LayerCall`)
    run        one call of a torch module (`ModuleRun`)
    rule       the entry of `parity.equivalents` for one kind of layer (`LayerRule`)
    role       a tensor's name within its layer or module, such as `kernel` or `weight`
    positions  an array with a torch tensor's shape, which holds the index of each entry in the
               flat array of all Keras weights
    layout     the axis permutation and reshape from a Keras array to the port's
    random op  one request for random numbers, such as a dropout mask
    site       the identifier of a Keras random op, which is constant across steps
    form       one of several equivalent representations, such as a `Dense` as a convolution
"""
