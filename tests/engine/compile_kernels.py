"""Compiles each kernel as it is launched for Qwen3-8B, for an A100 and an H100. It needs no card."""

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from saltus.engine.cuda import kernels
from saltus.engine.cuda.attention import KernelAttention
from saltus.engine.tree import Chain

SHARED_MEMORY = {80: 166_912, 90: 232_448}
TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.int8: "*i8"}


class Compiler:
    """Stands in for a kernel."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *positional, num_warps, num_stages, **named):
        arguments = dict(zip(self.kernel.arg_names, positional, strict=False)) | named
        signature, constants, aligned = {}, {}, {}
        for index, name in enumerate(self.kernel.arg_names):
            value = arguments[name]
            if value is None or name.isupper():
                signature[name], constants[name] = "constexpr", value
            elif isinstance(value, torch.Tensor):
                signature[name], aligned[index,] = TYPES[value.dtype], [["tt.divisibility", 16]]
            else:
                signature[name] = "fp32" if isinstance(value, float) else "i32"
        source = triton.compiler.ASTSource(self.kernel, signature, constants, aligned)
        for capability, limit in SHARED_MEMORY.items():
            options = {"num_warps": num_warps, "num_stages": num_stages}
            built = triton.compile(source, GPUTarget("cuda", capability, 32), options)
            assert built.asm["cubin"] and built.metadata.shared <= limit, built.metadata.shared
            print(f"{self.kernel.__name__} sm_{capability}: {built.metadata.shared} bytes of shared memory")


if __name__ == "__main__":
    for name in ("forward", "backward_queries", "backward_keys"):
        setattr(kernels, name, Compiler(getattr(kernels, name)))
    query, key = (torch.zeros(4, heads, 128, dtype=torch.bfloat16, requires_grad=True) for heads in (32, 8))
    chains, arguments = [Chain(np.arange(4), 0)], (query, key, key, 0.1, None, None)
    KernelAttention(chains, query.device)(*arguments).sum().backward()
    with torch.no_grad():
        KernelAttention(chains, query.device)(*arguments)
