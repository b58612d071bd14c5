"""One choice among agents: python examples/shapes/router.py

The models are scripted unless AGENT_LLM_MODEL names a real one.
"""

import os

from perdure import Agent, AgentRuntime
from perdure.testing import scripted

MODEL = os.environ.get("AGENT_LLM_MODEL")

billing = Agent("billing", MODEL or scripted("Your invoice is on its way."), description="Invoices, refunds.")
general = Agent("general", MODEL or scripted("How can I help?"), description="Anything else.")

triage = Agent(
    "triage",
    MODEL or scripted('{"agent": "general", "confidence": 0.4, "reasoning": "It is unclear."}'),
    agents=[billing, general],
    strategy="router",
    min_confidence=0.7,
    patterns={"billing": ["invoice", "refund"]},
    fallback="general",
)

if __name__ == "__main__":
    with AgentRuntime() as runtime:
        for request in ("I need my invoice.", "Hello there."):
            result = runtime.run(triage, request)
            print(f"{result.route.agent}, by {result.route.source}: {result.output}")
