"""The entry point that every `import torch` runs. It must be quick, and must not fail."""

from typing import Any


def create(options: Any, _backend_options: object) -> Any:
    from .torch import ProcessGroup

    return ProcessGroup(options)


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "weft" not in dist.Backend.backend_list:
        dist.Backend.register_backend("weft", create, extended_api=True, devices=["cpu", "cuda"])
