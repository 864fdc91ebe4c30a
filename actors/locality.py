"""Which node captures for each trainer, so that states cross the network only where they have to."""

from collections import Counter
from fractions import Fraction


class Router:
    """Sends a trainer's captures to its own node, as far as that node's share of the capturers allows.

    The nodes with capturers to spare take the rest in turn.
    """

    def __init__(self, capturer_nodes: list[str], trainer_nodes: list[str]) -> None:
        self._trainer_nodes = trainer_nodes
        supply = _shares(capturer_nodes)
        demand = _shares(trainer_nodes)
        self._local_share = {node: min(Fraction(1), supply.get(node, 0) / share) for node, share in demand.items()}
        self._credit = dict.fromkeys(demand, Fraction(0))
        self._surplus = {
            node: share - demand.get(node, 0) for node, share in supply.items() if share > demand.get(node, 0)
        }
        self._taken: Counter[str] = Counter()

    def node_for(self, rank: int) -> str:
        own = self._trainer_nodes[rank]
        self._credit[own] += self._local_share[own]
        if self._credit[own] > 0:
            self._credit[own] -= 1
            return own
        other = min(self._surplus, key=lambda node: (self._taken[node] + 1) / self._surplus[node])
        self._taken[other] += 1
        return other


def _shares(nodes: list[str]) -> dict[str, Fraction]:
    return {node: Fraction(count, len(nodes)) for node, count in Counter(nodes).items()}
