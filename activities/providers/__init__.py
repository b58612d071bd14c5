"""Model providers, reached through the openai package."""
