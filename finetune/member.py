"""One process of a team: its connections, and the orders that it carries out."""

import io
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, distributed, nn

from topwork.finetune.backbones.hardware import keep_fewer_kernels
from topwork.finetune.core.errors import TeamBroken

type Order[T] = Callable[[Member], T]
TIME_TO_MEET = timedelta(minutes=10)
PATIENCE = timedelta(days=365)
"""The others wait through the leader's solvers. A process that dies is noticed by its socket."""


class Member:
    """A process's end of the connections."""

    def __init__(self, local_rank: int, **rendezvous: Any) -> None:
        keep_fewer_kernels()
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        distributed.init_process_group(backend, timeout=TIME_TO_MEET, **rendezvous)
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self.cores = torch.get_num_threads()
        """Its share, while the others compute too."""
        self.network: nn.Module | None = None
        self._local_rank, self._flat = local_rank, torch.zeros(0)
        self._messages: Any = distributed.new_group(backend="gloo", timeout=PATIENCE)

    def send(self, message: object, ranks: Iterable[int]) -> None:
        import cloudpickle  # Networks in training hold closures.

        torch.save(message, buffer := io.BytesIO(), cloudpickle)
        payload = torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)
        with _or_broken():
            for rank in ranks:
                distributed.send(torch.tensor([len(payload)]), rank, self._messages)
                distributed.send(payload, rank, self._messages)

    def receive(self, rank: int) -> Any:
        size = torch.zeros(1, dtype=torch.long)
        with _or_broken():
            distributed.recv(size, rank, self._messages)
            payload = torch.empty(int(size), dtype=torch.uint8)
            distributed.recv(payload, rank, self._messages)
        return torch.load(io.BytesIO(payload.numpy().data), "cpu", weights_only=False)

    def tell_everyone(self, order: Order[None]) -> None:
        self.send(order, range(1, self.size))
        order(self)

    def ask[T](self, orders: Sequence[Order[T]]) -> list[T]:
        """One for each process, from this one on. Any one's exception is raised here."""
        for rank, order in enumerate(orders[1:], 1):
            self.send(partial(Member.answer, order=order), [rank])
        try:
            own = orders[0](self)
        finally:
            others = [self.receive(rank) for rank in range(1, len(orders))]
        for result in others:
            if isinstance(result, Exception):
                raise result
        return [own, *others]

    def follow(self) -> None:
        while order := self.receive(0):
            order(self)

    def answer(self, order: Order[object]) -> None:
        try:
            result = order(self)
        except Exception as error:  # noqa: BLE001 - It is the leader's to deal with.
            result = error.with_traceback(None)
        self.send(result, [0])

    def adopt(self, network: nn.Module, device: torch.device) -> None:
        """It takes all the memory that the exchanges need, since they cannot fail halfway."""
        self.forget()
        if device.type == "cuda":
            torch.cuda.set_device(self._local_rank)
        self.network = network.to(device) if self.rank else network
        self._flat = torch.empty(sum(map(Tensor.numel, self._trained_weights())), device=device)

    def forget(self) -> None:
        self.network, self._flat = None, torch.zeros(0)

    def apply[T](self, work: Callable[[Any], T]) -> T:
        return work(self.network)

    @torch.no_grad()
    def copy_weights(self) -> None:
        if not (places := self._places()):
            return
        for weight, place in places if self.rank == 0 else ():
            place.copy_(weight)
        with _or_broken():
            distributed.broadcast(self._flat, 0)
        for weight, place in places if self.rank else ():
            weight.copy_(place)
            weight.grad = None

    @torch.no_grad()
    def add_gradients(self) -> None:
        gradients = [(w.grad, place) for w, place in self._places() if w.grad is not None]
        self._flat.zero_()
        for gradient, place in gradients:
            place.copy_(gradient)
        with _or_broken():
            distributed.reduce(self._flat, 0)
        for gradient, place in gradients:
            gradient.copy_(place)

    @contextmanager
    def taking_part(self) -> Iterator[None]:
        """A follower enters only once the leader has finished."""
        try:
            if self.rank:
                self.follow()
            yield
        finally:
            if isinstance(sys.exception(), KeyboardInterrupt | TeamBroken):
                cast(Any, distributed.group.WORLD).abort()  # NCCL would wait for the others.
            elif self.rank == 0:
                with suppress(TeamBroken):
                    self.send(None, range(1, self.size))
            distributed.destroy_process_group()

    def _trained_weights(self) -> list[Tensor]:
        assert self.network is not None
        return [weight for weight in self.network.parameters() if weight.requires_grad]

    def _places(self) -> list[tuple[Tensor, Tensor]]:
        """Each trained weight, and its part of the buffer that is exchanged."""
        weights = self._trained_weights()
        parts = self._flat.split([weight.numel() for weight in weights]) if weights else ()
        return [(w, part.view(w.shape)) for w, part in zip(weights, parts, strict=True)]


@contextmanager
def _or_broken() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise TeamBroken(
            "Another process of this job has ended, or cannot be reached. Run the same command "
            "again to go on."
        ) from error
