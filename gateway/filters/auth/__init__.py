"""Who is calling: API keys, JWTs and authentication services."""
