"""What to try next with a given plan, if a rank or the links limit the job."""

from bluefog_lite.monitor.report import Advice
from bluefog_lite.optim.plan import Plan


def advice_for(plan: Plan, ranks_per_machine: int, is_automatic: bool) -> Advice:
    is_gossip = plan.measures_distance and not plan.rule.averages_gradients
    could_share = is_gossip and not (plan.codec.is_exact or plan.hierarchical or plan.deadline)
    if is_automatic:
        for_links = "a larger batch, or more local_steps"
    elif could_share and ranks_per_machine > 1:
        for_links = "hierarchical=True, with which each value leaves a machine only once"
    else:
        for_links = 'compression="auto" and no other option, or a larger batch'
    smaller_batch = "a smaller batch there with step(samples=)"
    if plan.extra_steps:
        return Advice(for_links, f"more extra_steps, or {smaller_batch}")
    if is_gossip and plan.is_stateless and not plan.hierarchical:
        return Advice(for_links, f"extra_steps=8, or {smaller_batch}")
    return Advice(for_links, smaller_batch)
