"""What each of a policy's rules costs, or gains."""

from dataclasses import replace
from typing import Any

from dualjax.base.errors import InputError, warn_of
from dualjax.evaluation.comparison import Comparison
from dualjax.evaluation.evaluate import evaluation_of
from dualjax.evaluation.judging import EvaluateOptions, start_judging
from dualjax.evaluation.parts import shared_level
from dualjax.io import LogSource
from dualjax.ope.gains import lift
from dualjax.ope.result import Part
from dualjax.policy import Policy


def rule_costs(log: LogSource, policy: Policy, **options: Any) -> Comparison:
    """Compares a policy as it is served with the same policy less one rule, for each of its rules.

    A difference below 0 is what the rule costs. The pages that a rule leaves alone add no noise.
    A log that was itself served under a rule cannot tell what that one costs.

    Args:
        log: A `Log`, or anything that `read_log` reads.
        policy: One with rules.
        options: Those of `evaluate`.

    Returns:
        A `Comparison`, with a pair for each rule. Their verdicts hold together at the level.

    Example:
        >>> ruled = policy.with_rules({"recalled": {"exclude": [3]}})
        >>> dualjax.rule_costs(log, ruled, estimators=()).pairs[0].name
        "with 'recalled' against without"
    """
    if not isinstance(policy, Policy) or not policy.rules:
        raise InputError("the costs of rules need a policy that has some; see with_rules")
    rules = policy.rules
    rivals = [replace(policy, rules={n: rules[n] for n in rules if n != name}) for name in rules]
    judging = start_judging(log, [policy, *rivals], EvaluateOptions(**options))
    level, pairs = shared_level(judging.options.level, len(rules)), []
    for rival, name in enumerate(rules, 1):
        verdict, reason, difference, _ = judging.verdict(0, rival, level)[0]
        title, sides = f"with {name!r} against without", judging.pair(0, rival)
        events = sides[0].found.events
        pairs.append(Part(title, events, difference, lift(*sides, level), verdict, reason))
    served = evaluation_of(judging, 0)
    warn_of(served.warnings)
    return Comparison(tuple(pairs), {"the policy with all of its rules": served})
