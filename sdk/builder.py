"""Build an agent step by step."""


class AgentBuilder:
    pass
