"""The OpenAI API, served straight from model replicas."""
