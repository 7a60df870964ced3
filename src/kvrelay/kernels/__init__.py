"""The arithmetic of a step, behind one interface with four back ends.

`interface.Kernels` is what every model needs, and `experts` and `latent` are extensions for MoE and
MLA. `reference` is plain torch, against which `cpu`, `triton` and `flashinfer` are tested.
"""
