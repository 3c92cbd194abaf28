"""How far a log can speak for a policy."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dualjax.base.lazy import jax
from dualjax.ope.estimators import dr, ips
from dualjax.ope.feedback import Feedback, Values
from dualjax.ope.intervals import Bootstrap, bootstrap

NOTABLE_MASS = 1e-4
MIN_CLICKS = 10


class Diagnostics(NamedTuple):
    """How far a log can speak for a policy. w is an event's importance weight, and r its reward.

    Attributes:
        events: In the log.
        users: The independent units: the events, if the log names no users.
        ess: The effective sample size, (sum w)^2 / sum w^2.
        effective_clicks: The same of each user's sum of w (r - lowest r).
        max_weight: The largest w.
        mean_weight: Near 1 if the logger could show all that the policy shows.
        unsupported_mass: The policy's probability of items that the logger does not show.
        unsupported_is_exact: Whether whole logging distributions gave that figure.

    Example:
        >>> round(dualjax.evaluate(log, "uniform").diagnostics.max_weight, 3)
        1.0
    """

    events: float
    users: float
    ess: float
    effective_clicks: float
    max_weight: float
    mean_weight: float
    unsupported_mass: float
    unsupported_is_exact: bool


@dataclass(frozen=True, eq=False)
class Events:
    """What all policies that are judged on one log share."""

    item: np.ndarray  # [events]
    count: np.ndarray  # [events]
    cluster: np.ndarray | None  # [events] codes of what is resampled as one; None for each event
    seed: int

    @cached_property
    def draws(self) -> Bootstrap:
        return bootstrap(self.count, self.cluster, self.seed)

    def take(self, rows: np.ndarray) -> "Events":
        cluster = None if self.cluster is None else self.cluster[rows]
        return Events(self.item[rows], self.count[rows], cluster, self.seed)

    def effective(self, values: np.ndarray) -> float:
        """How many equal terms the units' sums of these values are worth."""
        if self.cluster is None:
            return _effective(values, self.count)
        return _effective(np.bincount(self.cluster, values * self.count), 1.0)


@dataclass(frozen=True, eq=False)
class Side:
    """One policy on those events."""

    events: Events
    feedback: Feedback
    unseen: np.ndarray | None  # [events] the mass that has no support; None for the logger itself
    is_exact: bool  # whether that is all such mass, or only the evident part
    known: dict[str, float] = field(default_factory=dict)  # diagnostics that merged rows would lose

    @property
    def is_logger(self) -> bool:
        return self.unseen is None

    def take(self, rows: np.ndarray, events: Events) -> "Side":
        feedback = jax.tree.map(lambda column: column[rows], self.feedback)
        unseen = None if self.unseen is None else self.unseen[rows]
        return Side(events, feedback, unseen, self.is_exact)

    @cached_property
    def logger(self) -> "Side":
        """Its weights are 1, and its doubly robust terms are the rewards."""
        r, p, q = self.feedback.reward, self.feedback.propensity, self.feedback.predicted
        feedback = Feedback.unchecked(r, p, p, q, q, self.feedback.count, None)
        return Side(self.events, feedback, None, True)

    @cached_property
    def leeway(self) -> np.ndarray:
        """How far the truth may lie below and above `dr`, which guesses what unsupported items
        earn. They may earn any reward in the log's range."""
        if (mass := self.found.unsupported_mass) <= NOTABLE_MASS:
            return np.zeros(2)
        least, most = mass * self.feedback.reward.min(), mass * self.feedback.reward.max()
        guess = np.clip(dr(self.feedback).value - ips(self.feedback).value, least, most)
        return np.array([guess - least, most - guess])

    @cached_property
    def found(self) -> Diagnostics:
        feedback, count, cluster = self.feedback, self.events.count, self.events.cluster
        w = np.asarray(feedback.weight)
        mean_weight, mass = float(feedback.mean(w)), 0.0
        if self.unseen is not None:
            mass = float(feedback.mean(self.unseen))
        # The weights average 1 less the unsupported mass. Only a shortfall beyond chance counts.
        most = 1 - mass - NOTABLE_MASS
        if not self.is_exact and self.events.draws.estimate(Values(w), 0.99).high < most:
            mass = 1 - mean_weight
        n_events = len(w) if feedback.count is None else float(feedback.n_events)
        users = n_events if cluster is None else int(np.count_nonzero(np.bincount(cluster, count)))
        return Diagnostics(
            events=n_events,
            users=users,
            ess=_effective(w, count),
            effective_clicks=self.events.effective(w * (feedback.reward - feedback.reward.min())),
            max_weight=float(w.max()),
            mean_weight=mean_weight,
            unsupported_mass=mass,
            unsupported_is_exact=self.is_exact,
        )._replace(**self.known)  # type: ignore[arg-type]


def doubts(side: Side) -> list[str]:
    feedback, found, said = side.feedback, side.found, []
    if found.unsupported_mass > NOTABLE_MASS:
        said.append(
            f"missing support: {unsupported_share(found)} of the policy's choices are items that "
            "the logging policy does not show in those contexts; IPS counts them as 0, the others "
            "guess, and the intervals allow them any reward"
        )
    rate = feedback.mean(feedback.reward > feedback.reward.min())
    if found.ess < found.events / 2 and (found.ess < 100 or 0 < found.ess * rate < MIN_CLICKS):
        said.append(
            f"the effective sample size is {found.ess:,.0f} of {found.events:,.0f} events (largest "
            f"weight {found.max_weight:.3g}): too few, at this rate of clicks, for sure estimates"
        )
    return said


def unsupported_share(found: Diagnostics) -> str:
    return f"{'' if found.unsupported_is_exact else 'about '}{100 * found.unsupported_mass:.3g}%"


def _effective(values: np.ndarray, count: np.ndarray | float) -> float:
    squares = float(np.sum(count * values**2))
    return float(np.sum(count * values)) ** 2 / squares if squares else 0.0
