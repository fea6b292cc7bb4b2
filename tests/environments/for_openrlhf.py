"""An environment for OpenRLHF, which is not installed."""

import numpy as np
from openrlhf.utils.agent import AgentInstanceBase, MultiTurnAgentExecutor


class AgentInstance(AgentInstanceBase):
    async def reset(self, states, **kwargs):
        return {"observation": states["observation"]}

    async def step(self, states, **kwargs):
        right = states["action_text"] == states["label"]
        again = f"No, after {len(states['observation_text'])} letters."
        return {
            "rewards": np.array([float(right)]),
            "environment_feedback": f"\n\nHuman: {again}\n</s>\n\nAssistant: ",
            "done": right,
            "sampling_params": states["sampling_params"],
        }


class AgentExecutor(MultiTurnAgentExecutor):
    def __init__(self):
        super().__init__(AgentInstance)
