"""The weights under which a few given scores best predict the rewards together."""

import numpy as np
from scipy import linalg, optimize

from dualjax.solve.row_loss import RowLoss


def stack(
    loss: RowLoss, table: np.ndarray, level: float, precision: float, offset: np.ndarray | float = 0
) -> tuple[np.ndarray, float, float]:
    """[columns] weights of 0 or more for a [rows, columns] table, a constant to add, and the loss.

    The weights' prior has this precision around equal shares. The constant starts at `level`.
    """
    centre, n_columns = table.mean(axis=0, dtype=float), table.shape[1]
    x = np.column_stack([np.ones(len(table)), table - centre])
    mean, ridge = np.full(1 + n_columns, 1 / n_columns), np.append(1e-6, [precision] * n_columns)
    weights, low = np.append(level, np.zeros(n_columns)), np.append(-np.inf, np.zeros(n_columns))
    for _ in range(25):  # each Newton step is a least-squares problem with bounds
        value, slope, curvature = loss(x @ weights + offset)
        root = linalg.cholesky(x.T * curvature @ x + np.diag(ridge))
        pull = linalg.solve_triangular(root, x.T @ slope + ridge * (weights - mean), trans="T")
        best = optimize.lsq_linear(root, root @ weights - pull, (low, np.inf), "bvls").x
        distance = np.sqrt(np.mean((x @ (best - weights)) ** 2))
        weights = weights + (best - weights) / max(distance, 1)
        if distance < 1e-4:
            break
    return weights[1:], float(weights[0] - centre @ weights[1:]), value
