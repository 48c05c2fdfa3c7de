"""Who is calling: API keys, access tokens and authentication services."""
