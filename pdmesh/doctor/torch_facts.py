"""What a probe has found out about torch, the GPUs that it sees, and their driver."""

from pydantic import BaseModel


class Gpu(BaseModel):
    name: str
    memory_bytes: int


class TorchFacts(BaseModel):
    version: str
    cuda: str | None = None
    """The version of CUDA that torch was built for."""
    rocm: str | None = None
    gpus: list[Gpu] = []
    error: str = ""
    """Why a build for GPUs can't start them, or can't compute on one."""
    driver_cuda: str | None = None
    """The newest version of CUDA that NVIDIA's driver supports."""
    has_dma_buf: bool = False
    """Whether NVIDIA's driver can export GPU memory as a DMA-BUF."""
