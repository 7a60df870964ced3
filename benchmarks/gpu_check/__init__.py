"""`make gpu-check`: the GPU path against its oracles, and then against its speed targets.

It runs from the source tree, and needs only torch, triton, transformers, grpcio and protobuf.
It has been rehearsed in Triton's interpreter, and has never run on a GPU.
"""
