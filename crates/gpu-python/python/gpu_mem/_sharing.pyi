import os
from collections.abc import Callable
from typing import Any

class View:
    """All of a region's bytes, which it keeps alive."""

    size: int
    host_address: int | None

    def write_bytes(self, offset: int, sources: list[tuple[int, int]]) -> None:
        """Writes from these addresses and sizes, which are trusted to be host memory outside the region."""

    def write_tensors(self, tensors: list[Any]) -> None:
        """Writes DLPack tensors back to back, from the start."""

    def read_bytes(self, address: int, size: int) -> None:
        """Reads the first bytes to an address, which is trusted to be host memory."""

    def read_byte_strings(self, offset: int, count: int) -> list[bytes]: ...
    def tensor(self, datatype: str, shape: list[int]) -> Any:
        """A DLPack tensor of its first bytes. The type has Triton's name."""

class Key:
    """Removes a system region's key when it is collected."""

def create_cuda_region(size: int, device: int) -> tuple[View, str]:
    """A region, and its handle in base64."""

def create_system_region(key: str, size: int, create_new: bool) -> tuple[View, Key | None]:
    """A region, and its key if that is new."""

class TensorSet:
    version: int

    def tensors(self) -> list[tuple[str, Any]]: ...

class Publisher:
    def __init__(self, name: str) -> None: ...
    def publish(self, tensors: list[tuple[str, Any]], device: int | None) -> TensorSet: ...
    def publish_safetensors(
        self, path: str | os.PathLike[str], device: int, progress: Callable[[int, int], object] | None
    ) -> TensorSet: ...
    def republish(self, set: TensorSet) -> None: ...

class Reader:
    def __init__(self, name: str) -> None: ...
    def receive(self, milliseconds: int) -> TensorSet | None: ...

class Sender:
    @staticmethod
    def on_socket(descriptor: int, slots: int, slot_size: int, device: int | None) -> Sender:
        """It keeps a duplicate of the descriptor."""

    def send(self, tensor: Any, milliseconds: int) -> bool:
        """Says whether a slot came free in time."""

class Receiver:
    @staticmethod
    def on_socket(descriptor: int) -> Receiver:
        """It keeps a duplicate of the descriptor."""

    def receive(self, milliseconds: int) -> Any | None: ...
