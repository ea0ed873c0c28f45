"""What the emulated op library in this process has launched so far."""

from paddle_infer.ops.library import load_library


def graph_launches():
    return load_library().cuda_emulation_graph_launches()


def kernel_launches(parameter_type):
    """Of the kernels that have a parameter whose mangled type holds this text."""
    return load_library().cuda_emulation_kernel_launches(parameter_type.encode())
