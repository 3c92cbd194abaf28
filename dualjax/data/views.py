"""Users' organic views, and the counts that make them a context."""

from typing import NamedTuple

import numpy as np
from scipy import sparse


class Views(NamedTuple):
    """Organic views in order. Context row c counts `item[start[c]:stop[c]]`."""

    user: np.ndarray  # [views], ascending
    item: np.ndarray  # [views]
    start: np.ndarray  # [contexts]
    stop: np.ndarray  # [contexts]

    def counts(self, n_items: int, decay: float = 1.0) -> sparse.csr_array:
        """[contexts, items] view counts, each view weighted by `decay` ** (views since)."""
        lengths = (self.stop - self.start).astype(np.int64)
        # Spelling out every history at once would take many times the memory of the result.
        cuts = np.flatnonzero(np.diff(np.cumsum(lengths) // 4_000_000)) + 1
        blocks = []
        for stop, length in zip(np.split(self.stop, cuts), np.split(lengths, cuts), strict=True):
            bounds = np.concatenate([[0], np.cumsum(length)])
            age = np.repeat(bounds[1:], length) - np.arange(bounds[-1]) - 1
            seen = self.item[np.repeat(stop, length) - 1 - age]
            weight = np.ones(len(age), np.float32) if decay == 1 else np.float32(decay) ** age
            block = sparse.csr_array(
                (weight.astype(np.float32), seen.astype(np.int32), bounds.astype(np.int32)),
                shape=(len(stop), n_items),
            )
            block.sum_duplicates()
            blocks.append(block)
        return sparse.vstack(blocks, format="csr")
