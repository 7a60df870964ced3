"""The `flashinfer` back end: the Triton kernels, with FlashInfer's attention on the same pool.

This code has never run on a GPU. It has been run against FlashInfer's own Python code, with the
compiled module replaced by a stand-in, and what it assumes of that module comes from reading the
CUDA sources of release 0.6.18.post1.
"""
