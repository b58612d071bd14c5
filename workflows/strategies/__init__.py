"""Teams and pipelines that run their members without a tool-calling loop of their own."""
