"""What `dualjax inspect` tells of a log or a policy."""

from typing import Any

import numpy as np

from dualjax.data.log import Log
from dualjax.policy import Policy


def log_facts(log: Log) -> dict[str, Any]:
    shown, p = np.bincount(log.action, log.count, log.n_items), log.propensity
    order = np.argsort(-shown, kind="stable")[:5]
    return {
        "kind": f"log of {log.schema.kind} contexts",
        "events": len(log),
        "users": None if log.user is None else log.n_users,
        "items": log.n_items,
        "never_shown": int(np.sum(shown == 0)),
        "most_shown": {str(log.items[j]): shown[j] / shown.sum() for j in order},
        "features": log.n_features,
        "clicks": np.count_nonzero(log.reward),
        "reward": {"min": log.reward.min(), "mean": log.mean_reward, "max": log.reward.max()},
        "propensity": None
        if p is None
        else {"min": p.min(), "median": np.median(p), "max": p.max()},
        "notes": log.notes,
    }


def policy_facts(policy: Policy) -> dict[str, Any]:
    return {
        "kind": f"policy for {policy.schema.kind} contexts",
        "method": policy.method,
        "settings": policy.hparams,
        "status": policy.status,
        "items": policy.items.tolist(),
        "features": [*policy.schema.numeric, *policy.schema.categorical],
        **(
            {}
            if policy.position_bias is None
            else {"position_bias": policy.position_bias.round(3).tolist()}
        ),
        "notes": policy.notes,
    }


def brief(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {brief(item)}" for key, item in value.items()) or "none"
    if isinstance(value, list):
        more = f", ... ({len(value):,} in all)" if len(value) > 10 else ""
        return ", ".join(map(str, value[:10])) + more or "none"
    if isinstance(value, float):
        return f"{value:.4g}"
    return "none" if value is None else str(value)
