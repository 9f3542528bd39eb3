"""Several processes on one job. The first leads, and the others compute the batches that it sends.

Only the leader reads the data, runs the solvers, keeps the time and writes. So no decision can
differ between processes, and a job gives what one process gives.
"""

import io
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from topwork.finetune.errors import InputError, TeamBroken, counted
from topwork.finetune.hardware import Hardware

T = TypeVar("T")
PATIENCE = timedelta(days=365)
"""The others wait through the leader's solvers. A process that dies is noticed by its socket."""
LAUNCHERS_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "PMI_", "OMPI_", "MV2_", "ACCELERATE_")


class Member:
    """A process's end of the connections."""

    def __init__(self, local_rank: int, **rendezvous: Any) -> None:
        has_gpus = torch.cuda.is_available()
        distributed.init_process_group("cpu:gloo,cuda:nccl" if has_gpus else "gloo", **rendezvous)
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._local_rank = local_rank
        self._messages: Any = distributed.new_group(backend="gloo", timeout=PATIENCE)
        self.network: nn.Module | None = None

    def send(self, message: object, ranks: Sequence[int]) -> None:
        import cloudpickle  # Networks in training hold closures.

        torch.save(message, buffer := io.BytesIO(), cloudpickle)
        payload = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
        with _or_broken():
            for rank in ranks:
                distributed.send(torch.tensor([len(payload)]), rank, self._messages)
                distributed.send(payload, rank, self._messages)

    def receive(self, rank: int) -> Any:
        with _or_broken():
            distributed.recv(size := torch.zeros(1, dtype=torch.long), rank, self._messages)
            distributed.recv(
                payload := torch.empty(int(size), dtype=torch.uint8), rank, self._messages
            )
        return torch.load(io.BytesIO(payload.numpy().data), "cpu", weights_only=False)

    def everyone(self, order: Callable[["Member"], None]) -> None:
        self.send(order, range(1, self.size))
        order(self)

    def follow(self) -> None:
        while order := self.receive(0):
            order(self)

    def adopt(self, network: nn.Module | None, device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(self._local_rank)
        self.network = network.to(device) if network is not None and self.rank else network

    def answer(self, work: Callable[[Any], object]) -> None:
        try:
            result = work(self.network)
        except Exception as error:  # noqa: BLE001 - It is the leader's to deal with.
            result = error.with_traceback(None)
        self.send(result, [0])

    @torch.no_grad()
    def copy_weights(self) -> None:
        if weights := self._trained_weights():
            with _or_broken():
                distributed.broadcast(flat := torch.cat([each.flatten() for each in weights]), 0)
            for weight, values in _parts(weights, flat) if self.rank else ():
                weight.copy_(values)
                weight.grad = None

    @torch.no_grad()
    def add_gradients(self) -> None:
        weights = self._trained_weights()
        own = [torch.zeros_like(each) if each.grad is None else each.grad for each in weights]
        with _or_broken():
            distributed.reduce(flat := torch.cat([each.flatten() for each in own]), 0)
        for weight, total in _parts(weights, flat):
            if weight.grad is not None:
                weight.grad.copy_(total)

    def _trained_weights(self) -> list[Tensor]:
        assert self.network is not None
        return [weight for weight in self.network.parameters() if weight.requires_grad]


_leader: Member | None = None


def size() -> int:
    return _leader.size if _leader else 1


def size_for(network: nn.Module) -> int:
    """How many processes hold this network."""
    return _leader.size if _leader and _leader.network is network else 1


@contextmanager
def sharing(network: nn.Module, hardware: Hardware) -> Iterator[None]:
    """Give the others a copy. Meanwhile only weights that require a gradient may change."""
    if not (leader := _leader) or leader.network is not None:
        yield
        return
    leader.everyone(partial(Member.adopt, network=network, device=hardware.device))
    try:
        yield
    finally:
        leader.network = None


def update(network: nn.Module) -> None:
    """Bring the others' copies up to date, with no gradients."""
    if _leader and size_for(network) > 1:
        _leader.everyone(Member.copy_weights)


def add_gradients(network: nn.Module) -> None:
    if _leader and size_for(network) > 1:
        _leader.everyone(Member.add_gradients)


def run(network: nn.Module, works: Sequence[Callable[[Any], T]]) -> list[T]:
    """Call each on one process's copy of the network, the first here."""
    if not (_leader and works[1:]):
        return [work(network) for work in works]
    for rank, work in enumerate(works[1:], 1):
        _leader.send(partial(Member.answer, work=work), [rank])
    try:
        own = works[0](network)
    finally:
        others = [_leader.receive(rank) for rank in range(1, len(works))]
    for result in others:
        if isinstance(result, Exception):
            raise result
    return [own, *others]


@contextmanager
def launched() -> Iterator[bool]:
    """Join the processes of torchrun or accelerate launch. Yield whether this one is to lead."""
    member = Member(int(os.environ.get("LOCAL_RANK", 0)))
    for name in list(os.environ):  # Accelerate would otherwise expect every process in each step.
        if name.startswith(LAUNCHERS_VARIABLES):
            del os.environ[name]
    with _taking_part(member):
        yield member.rank == 0


@contextmanager
def of(count: int, hardware: Hardware) -> Iterator[None]:
    """Lead so many processes on this machine, unless a launcher has made a team already."""
    if count == 1 or _leader:
        yield
        return
    cores = torch.get_num_threads()
    if hardware.device.type == "mps" or hardware.precision == "int8":
        raise InputError("--devices is for CUDA devices, or a CPU without int8. Leave it out.")
    if hardware.is_cuda and count > (present := torch.cuda.device_count()):
        raise InputError(f"PyTorch finds only {counted(present, 'GPU')} here. Lower --devices.")
    with ExitStack() as stack:
        meeting = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/meeting"
        for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":  # Nothing listens beyond loopback.
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
        share = max(1, cores // count)
        others = [stack.enter_context(_follower(meeting, n, count, share)) for n in range(1, count)]
        if not all(other.stdout and other.stdout.readline() for other in others):
            raise TeamBroken("One of the processes of --devices could not start.")
        stack.callback(torch.set_num_threads, cores)
        torch.set_num_threads(share)
        with _taking_part(Member(0, init_method=meeting, rank=0, world_size=count)):
            yield


@contextmanager
def _taking_part(member: Member) -> Iterator[None]:
    global _leader
    try:
        if member.rank:
            member.follow()
        _leader = None if member.rank else member
        yield
    finally:
        if _leader and not isinstance(sys.exception(), KeyboardInterrupt | TeamBroken):
            with suppress(TeamBroken):
                member.send(None, range(1, member.size))
        _leader = None
        distributed.destroy_process_group()


@contextmanager
def _follower(meeting: str, rank: int, count: int, cores: int) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-P", "-m", "topwork.finetune.follower", meeting, rank, count]
    with subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        env=os.environ | {"OMP_NUM_THREADS": str(cores)},
        start_new_session=True,  # Ctrl-C is for the leader.
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def _or_broken() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TeamBroken(
            "Another process of this job has ended, or cannot be reached. Run the same command "
            "again to go on."
        ) from error


def _parts(weights: Sequence[Tensor], flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for weight, values in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
        yield weight, values.view(weight.shape)
