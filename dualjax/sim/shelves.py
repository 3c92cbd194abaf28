"""The shop's pages: how a logger fills them, with exact propensities, and how they are clicked."""

from typing import NamedTuple

import numpy as np
from scipy import special

STAY = 0.9  # the chance that a visitor who has not clicked reads on, in the cascade
N_SHUFFLES = 8


class Logger(NamedTuple):
    """With probability `epsilon` a page is uniformly random. Else it is one of a few orders, each
    from the scores and noise of 1 / `sharpness`, so that every kind of propensity is a short sum.
    With one slot it is the softmax itself."""

    score: np.ndarray  # [requests, candidates] -inf for what it cannot show
    sharpness: float | None  # None for the best alone
    epsilon: float


def draw_pages(
    logger: Logger, n_slots: int, kind: str | None, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """[requests, slots] the candidates' places, and their propensities of this kind, if any."""
    score, sharpness, epsilon = logger
    is_open, rows = score > -np.inf, np.arange(len(score))
    n_open = is_open.sum(axis=1, keepdims=True)

    def order(keys: np.ndarray) -> np.ndarray:
        return np.argsort(np.where(is_open, -keys, np.inf), axis=1, kind="stable")[:, :n_slots]

    logit = np.where(is_open, score, 0) * (1 if sharpness is None else sharpness)
    is_soft = bool(sharpness)
    n_orders = N_SHUFFLES if is_soft and n_slots > 1 else 1
    orders = np.stack(
        [order(logit + is_soft * random.gumbel(size=score.shape)) for _ in range(n_orders)]
    )
    place = orders[random.integers(n_orders, size=len(score)), rows]
    explores = random.random((len(score), 1)) < epsilon
    place = np.where(explores, order(random.random(score.shape)), place)
    if is_soft and n_slots == 1:
        softmax = special.softmax(np.where(is_open, logit, -np.inf), axis=1)
        return place, (1 - epsilon) * np.take_along_axis(softmax, place, 1) + epsilon / n_open
    if kind in (None, "marginal"):
        return place, (1 - epsilon) * (orders == place).mean(axis=0) + epsilon / n_open
    uniform = np.cumprod(1 / (n_open - np.arange(n_slots)), axis=1)
    joint = (1 - epsilon) * np.cumprod(orders == place, axis=2).mean(axis=0) + epsilon * uniform
    if kind == "list":
        return place, np.broadcast_to(joint[:, -1:], joint.shape)
    return place, np.minimum(joint / np.pad(joint[:, :-1], ((0, 0), (1, 0)), constant_values=1), 1)


def click_chances(relevance: np.ndarray, clicks: str) -> np.ndarray:
    """[pages, slots] the chance of a click, from that of one on an item that is seen."""
    if clicks == "position":
        return relevance * np.arange(1, relevance.shape[1] + 1) ** -0.8
    reads_on = np.cumprod(STAY * (1 - relevance[:, :-1]), axis=1)
    return relevance * np.pad(reads_on, ((0, 0), (1, 0)), constant_values=1)


def draw_clicks(relevance: np.ndarray, clicks: str, random: np.random.Generator) -> np.ndarray:
    chances = click_chances(relevance, clicks)
    if clicks == "position":
        return random.random(chances.shape) < chances
    is_past = np.cumsum(chances, axis=1) > random.random((len(chances), 1))  # one click at most
    return np.diff(is_past, axis=1, prepend=False)
