"""Collectors whose agents need no model."""

from helpers import make_prompt_builder

from vldac_lib.env_factories import make_collector
from vldac_lib.rollout import ScriptedReply


def make_scripted_collector(config, env_pool, *replies, blind=False):
    """Return a collector whose agent cycles through `replies` within each episode."""

    def get_replies(episodes, rngs):
        return [ScriptedReply(replies[len(episode.transitions) % len(replies)]) for episode in episodes]

    return make_collector(config, env_pool, get_replies, make_prompt_builder(config), blind)
