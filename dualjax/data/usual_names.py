"""What the columns that play a part in a log are usually called."""

NAMES = {  # in order of preference
    "action": ("action", "action_id", "item_id", "item", "arm"),
    "reward": ("reward", "click", "clicked"),
    "propensity": (
        "propensity",
        "propensity_score",
        "pscore",
        "action_prob",
        "probability",
        "prob",
        "conditional_propensity",
    ),
    "user": ("user", "user_id", "uid"),
    "weight": ("weight", "sample_weight", "row_weight"),
    "allowed": ("allowed", "allowed_items", "allowed_actions", "candidates"),
    "position": ("position",),
    "request": ("request_id",),
}
STREAM_NAMES = {
    "view": ("view", "viewed", "viewed_item", "v"),
    "kind": ("z", "event", "event_type", "kind", "type"),
    "time": ("t", "time", "timestamp", "ts", "datetime", "event_time", "date"),
    "logging": ("ps-a",),
    "n_items": ("n_items",),
}
VIEWS = "views"  # the name of the history that they are, beside a table of items
