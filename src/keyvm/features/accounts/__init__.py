"""Who is calling: people, their organizations, API keys and tokens."""
