"""A function as an agent: python examples/shapes/custom_agent.py"""

from perdure import AgentRuntime, Message, define_agent


@define_agent
def checksum(messages: list[Message]) -> str:
    """Says how long the conversation is."""
    text = "\n".join(message.content for message in messages)
    return f"characters={len(text)}"


if __name__ == "__main__":
    with AgentRuntime() as runtime:
        messages = [{"role": "user", "content": "Count"}, {"role": "user", "content": "these"}]
        runtime.run(checksum, messages).print_result()
