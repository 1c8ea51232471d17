"""The fast paths of a GPU. Only `kernels` and `attention` import Triton, so only they may be missing."""
