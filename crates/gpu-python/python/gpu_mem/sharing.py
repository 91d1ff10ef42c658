"""Tensors shared with other processes of this user, in Python or Rust: published sets, and a channel.

A tensor that goes in is any object with `__dlpack__`. One that comes out is for `torch.from_dlpack`
and its likes, and a write to it kills the process. `device` is a CUDA ordinal, or None for host memory, and a
`timeout` is in seconds. Waiting releases the GIL and answers Ctrl-C. Each object serves one thread at a time.
"""

import functools
import math
import os
import select
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from . import _sharing

__all__ = ["Publisher", "Reader", "Receiver", "Sender", "TensorSet"]

_T = TypeVar("_T")
_Self = TypeVar("_Self", bound="_Closable[Any]")
# Python handles signals only between the compiled calls.
_LONGEST_WAIT = 0.1
# DLPack's numbers for a CUDA device, and for the stream whose handle is 0.
_DLPACK_CUDA, _LEGACY_STREAM = 2, 1


def _wait(attempt: Callable[[int], _T | None], timeout: float | None) -> _T | None:
    left = math.inf if timeout is None else timeout
    if not left >= 0:
        raise ValueError(f"a timeout is None or a number of seconds from 0 on, not {timeout!r}")
    deadline = time.monotonic() + left
    while (found := attempt(math.ceil(1000 * min(left, _LONGEST_WAIT)))) is None:
        left = deadline - time.monotonic()
        if left <= 0:
            break
    return found


def _check_socket(sock: socket.socket) -> None:
    if not (isinstance(sock, socket.socket) and sock.family == socket.AF_UNIX and sock.type == socket.SOCK_STREAM):
        raise TypeError(f"a channel needs a Unix stream socket, not {sock!r}")
    # It raises unless the socket is open and connected.
    sock.getpeername()


class _Closable(Generic[_T]):
    _inner: _T | None = None

    def _open(self) -> _T:
        if self._inner is None:
            raise ValueError(f"the {type(self).__name__} is closed")
        return self._inner

    def close(self) -> None:
        """Ends it now, as leaving a `with` block does. Its tensors stay valid."""
        self._inner = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class TensorSet(Mapping[str, Any]):
    """One whole version of the published tensors, by name. It stays valid whatever becomes of the publisher."""

    def __init__(self, inner: _sharing.TensorSet) -> None:
        self._inner = inner

    # Built at first use, since a Ctrl-C during `receive` must not lose the version.
    @functools.cached_property
    def _tensors(self) -> dict[str, Any]:
        return dict(self._inner.tensors())

    @property
    def version(self) -> int:
        """The version's number. A publisher counts from 1, or on from a version that it republishes."""
        return self._inner.version

    def to_torch(self) -> dict[str, Any]:
        """Every tensor as PyTorch's, with no copy. It is faster than `torch.from_dlpack` of each.

        PyTorch does not know that they are read-only, so clone one before you change it.
        """
        import torch

        # They are all on one device, and asking for its stream is most of the time of `from_dlpack`.
        kind, device = next((it.__dlpack_device__() for it in self.values()), (None, None))
        stream = (torch.cuda.current_stream(device).cuda_stream or _LEGACY_STREAM) if kind == _DLPACK_CUDA else None
        return {
            name: torch.from_dlpack(it.__dlpack__(stream=stream, max_version=(1, 0)))
            for name, it in self._tensors.items()
        }

    def __getitem__(self, name: str) -> Any:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class Publisher(_Closable[_sharing.Publisher]):
    """Offers the newest version of a set of tensors under a name. Raises FileExistsError if that is taken."""

    def __init__(self, name: str) -> None:
        self._inner = _sharing.Publisher(name)

    def publish(self, tensors: Mapping[str, Any], *, device: int | None) -> TensorSet:
        """Copies tensors from anywhere into the next version, and gives that. Blocks until they are there."""
        return TensorSet(self._open().publish(list(tensors.items()), device))

    def publish_safetensors(
        self, path: str | os.PathLike[str], *, device: int, progress: Callable[[int, int], object] | None = None
    ) -> TensorSet:
        """Reads a checkpoint straight into the next version, so that the device never holds it twice.

        `path` and `progress` are as for `gpu_mem.load_safetensors`. It needs a device, but not PyTorch.
        """
        return TensorSet(self._open().publish_safetensors(path, device, progress))

    def republish(self, tensors: TensorSet) -> None:
        """Offers a version that was published before, with no copy, as after its publisher's death."""
        if not isinstance(tensors, TensorSet):
            raise TypeError(f"only a TensorSet can be republished, not a {type(tensors).__name__}")
        self._open().republish(tensors._inner)


class Reader(_Closable[_sharing.Reader]):
    """Receives the versions under a name. Raises FileNotFoundError if nobody has the name yet."""

    def __init__(self, name: str) -> None:
        self._inner = _sharing.Reader(name)

    def receive(self, timeout: float | None = None) -> TensorSet | None:
        """The newest version, once that is newer than the last one it gave; or None after `timeout`.

        Raises ConnectionError while the name has no publisher, and may be called again.
        """
        found = _wait(lambda milliseconds: self._open().receive(milliseconds), timeout)
        return None if found is None else TensorSet(found)


class Sender(_Closable[_sharing.Sender]):
    """The sending end of a channel with `slots` slots of `slot_size` bytes. It takes the socket over."""

    def __init__(self, sock: socket.socket, slots: int, slot_size: int, *, device: int | None) -> None:
        _check_socket(sock)
        with sock:
            self._inner = _sharing.Sender.on_socket(sock.fileno(), slots, slot_size, device)

    def send(self, tensor: Any, timeout: float | None = None) -> None:
        """Copies a tensor into a slot, once one is free, and sends that.

        Raises TimeoutError after `timeout`, and ConnectionError from 100 ms after the receiver has gone.
        """
        if not _wait(lambda milliseconds: self._open().send(tensor, milliseconds) or None, timeout):
            raise TimeoutError(f"no slot came free in {timeout} s")


class Receiver(_Closable[_sharing.Receiver]):
    """The receiving end of a channel. It waits for the sender, as the socket's timeout says, and takes it over."""

    def __init__(self, sock: socket.socket) -> None:
        _check_socket(sock)
        poller, timeout = select.poll(), sock.gettimeout()
        poller.register(sock, select.POLLIN)
        if not poller.poll(None if timeout is None else 1000 * timeout):
            raise TimeoutError(f"the other end made no Sender in {timeout} s")
        with sock:
            self._inner = _sharing.Receiver.on_socket(sock.fileno())

    def receive(self, timeout: float | None = None) -> Any | None:
        """The next tensor, with no copy, or None after `timeout`. Its slot goes back once nothing views it.

        Raises ConnectionError once the sender is gone and all that it sent has been received.
        """
        return _wait(lambda milliseconds: self._open().receive(milliseconds), timeout)
