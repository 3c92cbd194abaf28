"""Where training starts: a model made for the log, or one that the user brings."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from dualjax import models
from dualjax.base.errors import InputError, check_choice
from dualjax.base.options import Options
from dualjax.data.arrays import as_matrix
from dualjax.data.examples import Examples
from dualjax.data.log import Log
from dualjax.data.pair_encoder import PairEncoder, calls_for_pairs
from dualjax.models.protocol import Model, checked, is_model, is_pair_model, trainable
from dualjax.packing.batch import MAX_LINEAR_WEIGHTS
from dualjax.policy import Policy
from dualjax.serving import origins
from dualjax.serving.origins import Origin

MODEL_OPTIONS = ("rank", "intercept", "item_features")
ITEM_MODEL_OPTIONS = ("scale", "decay", "embedding", "intercept", "pretrain")


def for_kind_of_log(options: Options, is_views: bool) -> Options:
    """View counts get the papers' model; other features need scaling and an intercept."""
    return replace(
        options,
        scale=options.scale or ("raw" if is_views else "standard"),
        intercept=not is_views if options.intercept is None else options.intercept,
    )


def with_default_model(options: Options, log: Log) -> Options:
    """Features of items call for crosses, unless an option is given that only other models read."""
    is_free = options.model is None and not set(options.changed()) & set(ITEM_MODEL_OPTIONS)
    is_free = is_free and options.item_features is None
    return replace(options, model="crosses") if is_free and calls_for_pairs(log) else options


def scores_pairs(options: Options) -> bool:
    given = options.model.params if isinstance(options.model, Policy) else options.model
    return is_pair_model(model_maker(options) or given)


def check_model(options: Options, n_features: int, n_items: int) -> None:
    """Refuses, before any work, a model that cannot be made."""
    maker = model_maker(options)
    if options.pretrain and maker != models.LowRank.start:
        raise InputError("pretrain needs model='low_rank'")
    if options.item_features is not None and "item_features" not in model_options(options):
        raise InputError("item_features need model='low_rank'")
    n_weights = (options.embedding or n_features) * n_items
    if maker == models.Linear.start and n_weights > MAX_LINEAR_WEIGHTS:
        raise InputError(
            f"a linear model of {n_items:,} items needs {n_weights:,} weights, and the limit is "
            f"{MAX_LINEAR_WEIGHTS:,}; use the model low_rank or mlp, or the method auto"
        )


def initial_params(examples: Examples, options: Options) -> Model:
    if examples.source is not None:
        encoder = examples.source.encoder
        n_visitor, n_item, n_pair = encoder.widths
        sizes_of_pairs = {"n_pair_features": n_pair, "n_numbers": encoder.n_numbers}
        model = make_model(options, n_visitor, n_item, examples.mean_reward, sizes_of_pairs)
        return trainable(model)
    sizes = examples.n_inputs, examples.n_items
    model = make_model(options, *sizes, examples.mean_reward)
    return model if isinstance(options.model, str | None) else checked(model, *sizes)


def make_model(
    options: Options,
    n_inputs: int,
    n_items: int,
    mean_reward: float,
    more: dict[str, Any] | None = None,
) -> Any:
    if (maker := model_maker(options)) is None:
        return options.model.params if isinstance(options.model, Policy) else options.model
    offered = {
        "seed": options.seed,
        "rank": options.rank,
        "intercept": options.intercept,
        "item_features": _item_table(options, n_items),
        "mean_reward": mean_reward,
        **(more or {}),
    }
    taken = inspect.signature(maker).parameters
    return maker(n_inputs, n_items, **{n: v for n, v in offered.items() if n in taken})


def model_maker(options: Options) -> Callable[..., Model] | None:
    """The function of `(n_features, n_items)` that makes the model; None if one was given."""
    model = "linear" if options.model is None else options.model
    if isinstance(model, type):
        return getattr(model, "start", model)
    if isinstance(model, Policy) or is_model(model):
        return None
    if callable(model):
        return model
    if not isinstance(model, str):
        raise InputError(
            f"a {type(model).__name__} is no model: it has no embed; see dualjax.models.Model"
        )
    check_choice("model", model, models.TRAINED)
    return models.TRAINED[model].start


def model_options(options: Options) -> list[str]:
    """Those of `MODEL_OPTIONS` that shape this model."""
    maker = model_maker(options)
    return [name for name in MODEL_OPTIONS if maker and name in inspect.signature(maker).parameters]


def origin_of(options: Options) -> Origin | None:
    """The inputs and items to keep, if the start is a policy or a policy's parameters."""
    if isinstance(policy := options.model, Policy):
        origin = policy.origin
    elif (origin := origins.recall(options.model)) is None:  # type: ignore[assignment]
        return None
    if isinstance(encoder := origin.encoder, PairEncoder):
        return origin
    agreed = {
        "scale": options.scale in (None, encoder.scale),
        "decay": options.decay in (1, encoder.decay),
        "embedding": options.embedding in (0, *np.shape(encoder.embedding)[1:]),  # type: ignore[arg-type]
    }
    if isinstance(policy, Policy) and not all(agreed.values()):
        name = min(agreed, key=agreed.__getitem__)
        raise InputError(f"a fit that starts from a policy keeps its inputs, so leave out {name}=")
    return origin if all(agreed.values()) else None


def _item_table(options: Options, n_items: int) -> np.ndarray | None:
    if options.item_features is None:
        return None
    table = as_matrix(options.item_features, "item_features")
    table = table.toarray() if sparse.issparse(table) else table
    if len(table) != n_items or not np.isfinite(table).all():
        raise InputError(f"item_features needs a row of finite numbers for {n_items:,} items")
    return table
